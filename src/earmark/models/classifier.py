"""A classifier: waveforms to logits, front end included."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from earmark.audio.batching import stack_windows
from earmark.audio.decoding import Audio
from earmark.audio.frontends import FrontEndSpec
from earmark.errors import EarmarkError

# For one clip. The maximum window at 44.1 kHz is well within each limit.
_MAX_FRAMES = 2**13
_MAX_FEATURES = 2**19
_MAX_SAMPLES = 2**22  # counted once for each frame that holds them


def get_feature_shape(front_end: FrontEndSpec, window_s: float) -> tuple[int, int]:
    """Return a window's channels and frames, and raise above the limits, before any allocation."""
    sample_count = round(window_s * front_end.sample_rate)
    if front_end.kind == "waveform":
        shape, is_too_large = (1, sample_count), sample_count > _MAX_SAMPLES
    else:
        shape = bands, frames = front_end.bands, 1 + sample_count // front_end.hop
        is_too_large = (
            frames > _MAX_FRAMES
            or frames * bands > _MAX_FEATURES
            or frames * front_end.n_fft > _MAX_SAMPLES
        )
    if is_too_large:
        raise EarmarkError(
            f"A window of {window_s:g} s is too large for the model's front end ({front_end})."
        )
    return shape


class Classifier(nn.Module):
    """A feature extractor, a network and its labels.

    Args:
        network: Maps the front end's `(clips, channels, frames)` to `(clips, len(labels))`.
        labels: The class of each output.
        front_end: The feature extractor's settings.
        window_s: The input duration.

    Attributes:
        feature_extractor: The module that computes `front_end`.
        input_assumptions: A warning for each default that replaces missing input metadata.
        rescale_input: If the waveform scale is only assumed, builds the classifier for another.
    """

    def __init__(
        self,
        network: nn.Module,
        labels: Sequence[str],
        front_end: FrontEndSpec,
        window_s: float = 1.0,
    ) -> None:
        super().__init__()
        self.feature_extractor = front_end.build_feature_extractor()
        self.network = network
        self.labels = tuple(labels)
        self.front_end = front_end
        self.window_s = window_s
        self.input_assumptions: tuple[str, ...] = ()
        self.rescale_input: Callable[[float], Classifier] | None = None
        self.register_buffer("_anchor", torch.empty(0), persistent=False)

    @property
    def sample_rate(self) -> int:
        return self.front_end.sample_rate

    @property
    def device(self) -> torch.device:
        return self.get_buffer("_anchor").device

    @property
    def has_weights(self) -> bool:
        """Whether it has torch parameters. An inference-only model, such as ONNX, has none."""
        return next(self.network.parameters(), None) is not None

    def forward(self, waveforms: Tensor) -> Tensor:
        """Map windows `(clips, samples)` at `sample_rate` to logits `(clips, classes)`."""
        return self.network(self.feature_extractor(waveforms))

    def stack_windows(self, audio_clips: Sequence[Audio]) -> Tensor:
        """Resample, crop and pad `audio_clips` to the input of `forward`."""
        return stack_windows(audio_clips, self.sample_rate, self.window_s, self.device)

    def head(self) -> nn.Linear:
        """Return the classification head: the last `nn.Linear` that the forward pass calls."""
        silence = torch.zeros(2, round(self.window_s * self.sample_rate), device=self.device)
        modes = {layer: layer.training for layer in self.modules()}
        with torch.no_grad():
            layer, _ = self.eval()._trace_last_linear(self.feature_extractor(silence))
        for module, training in modes.items():
            module.training = training
        return layer

    def compute_embeddings(self, features: Tensor) -> Tensor:
        """Map `features` to the penultimate embeddings (the head's input), `(clips, units)`."""
        return self._trace_last_linear(features)[1].flatten(1)

    def _trace_last_linear(self, features: Tensor) -> tuple[nn.Linear, Tensor]:
        last_call: deque[tuple[nn.Linear, Tensor]] = deque(maxlen=1)
        with ExitStack() as hooks:
            for layer in self.network.modules():
                if isinstance(layer, nn.Linear):
                    hook = layer.register_forward_pre_hook(
                        lambda module, x: last_call.append((module, x[0]))
                    )
                    hooks.enter_context(hook)
            self.network(features)
        if not last_call:
            raise EarmarkError("This needs a torch model that ends in a linear layer.")
        return last_call[0]
