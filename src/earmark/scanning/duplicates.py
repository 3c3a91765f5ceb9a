"""Detection of duplicate trusted clips from their audio, so that each recording counts once.

`auditing.duplicates` compares the audit's features within one label of a whole corpus. Here the
comparison is incremental, ignores labels, and needs no features.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from earmark.audio.batching import stack_windows
from earmark.audio.decoding import Audio

BATCH_SIZE = 256
MIN_DUPLICATE_SIMILARITY = 0.4

_SAMPLE_RATE = 8000
_BAND_HZ = (200, 3400)
_MAX_BIN_COUNT = 1600
_ENVELOPE_BIN_COUNT = 9
_MAX_DEVIATION = 1.5  # in nepers, so that a few pure tones cannot dominate a fingerprint
_EPSILON = 1e-6


def compute_spectral_fingerprints(clips: Sequence[Audio], window_s: float) -> Tensor:
    """Return unit vectors `(clips, bins)` whose dot product is near 0 for separate recordings.

    A fingerprint is the log-magnitude spectrum of the whole window minus its moving average. It
    is invariant to time shift, gain and equalization, and does not depend on the word or speaker.
    """
    spectra = torch.fft.rfft(stack_windows(clips, _SAMPLE_RATE, window_s)).abs()
    first_bin, last_bin = (round(hz * window_s) for hz in _BAND_HZ)
    log_spectra = (spectra[:, first_bin:last_bin] + _EPSILON).log()
    envelopes = F.avg_pool1d(
        log_spectra, _ENVELOPE_BIN_COUNT, 1, _ENVELOPE_BIN_COUNT // 2, count_include_pad=False
    )
    stride = -(-log_spectra.shape[1] // _MAX_BIN_COUNT)
    deviations = (log_spectra - envelopes)[:, ::stride].clamp(-_MAX_DEVIATION, _MAX_DEVIATION)
    # The offset gives all digitally silent clips the same nonzero fingerprint.
    return F.normalize(deviations + _EPSILON)


class DuplicateIndex:
    """The fingerprints of the clips that were added so far.

    Args:
        window_s: The length of the window that the model reads from each clip.
    """

    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        self._batches: list[Tensor] = []

    def add(self, clips: Sequence[Audio]) -> None:
        """Add clips without comparing them."""
        for start in range(0, len(clips), BATCH_SIZE):
            batch = clips[start : start + BATCH_SIZE]
            self._batches.append(compute_spectral_fingerprints(batch, self._window_s))

    def add_and_flag(self, clips: Sequence[Audio]) -> NDArray[np.bool_]:
        """Add clips, and return for each whether it duplicates a clip that was added before it."""
        first_new = len(self._batches)
        self.add(clips)
        flags = [torch.zeros(0, dtype=torch.bool)]
        for index, batch in enumerate(self._batches[first_new:], first_new):
            similarity = (batch @ batch.T).tril(-1).amax(1)
            for earlier in self._batches[:index]:
                similarity = similarity.maximum((batch @ earlier.T).amax(1))
            flags.append(similarity >= MIN_DUPLICATE_SIMILARITY)
        return torch.cat(flags).numpy()
