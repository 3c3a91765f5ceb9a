"""StarGANv2-VC inference: the generator predicts envelopes and F0, and PSOLA renders them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from earmark.audio.envelope import BAND_COUNT
from earmark.audio.f0 import MAX_HZ
from earmark.audio.frames import smooth_frames
from earmark.errors import EarmarkError
from earmark.voices.converter import VoiceProfile
from earmark.voices.rendering import SourceFilterAnalysis, compute_emphasis
from earmark.voices.stargan.features import UNIT_DB, SpeechFeatures, upsample_features
from earmark.voices.stargan.networks import STYLE_SIZE, ConversionModel

_MAX_CHANGE_DB = 80.0  # Untrusted weights can produce any value.


@dataclass(frozen=True)
class StarGANConverter:
    """Any-to-many voice conversion with StarGANv2-VC. It is deterministic and ignores `seeds`.

    Attributes:
        model: The exponential moving average (EMA) of the generator and style encoder.
        emphasis_db: The RMS gain added to the narrow peaks and dips of the voice's mean spectrum.
            0 disables it.
    """

    model: ConversionModel
    emphasis_db: float

    def convert(
        self, waveforms: Tensor, sample_rate: int, profile: VoiceProfile, seeds: Sequence[int]
    ) -> Tensor:
        style, mean_envelope_db = read_profile(profile)
        return self._convert_to_voice(
            waveforms, sample_rate, (style.to(waveforms), mean_envelope_db.to(waveforms))
        )

    def resynthesise(self, waveforms: Tensor, sample_rate: int, seeds: Sequence[int]) -> Tensor:
        return self._convert_to_voice(waveforms, sample_rate, None)

    @torch.no_grad()
    def _convert_to_voice(
        self, waveforms: Tensor, sample_rate: int, voice: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        """Convert to `voice`, a style vector and mean envelope; None uses each clip's own."""
        model, clip_count = self.model.to(waveforms.device), len(waveforms)
        analysis = SourceFilterAnalysis.from_waveforms(waveforms, sample_rate)
        source = SpeechFeatures.from_analysis(analysis)
        if voice is None:
            pool_heads = torch.full((clip_count,), model.voice_count, device=waveforms.device)
            voice = (
                model.style_encoder(source, pool_heads),
                source.average_by_loudness(source.shape_db),
            )
        style, mean_envelope_db = voice
        converted = model.generator(source, style.expand(clip_count, -1))

        # The residual is upsampled to the analysis frame rate, which is twice the network's.
        _, frame_count, band_count = analysis.frames.shape_db.shape
        residual_db = (converted.shape - source.shape) * UNIT_DB + compute_emphasis(
            mean_envelope_db, self.emphasis_db
        )
        gain_db = (converted.loudness - source.loudness) * UNIT_DB
        residual_db, gain_db, hz = (
            upsample_features(values.nan_to_num().clamp(-limit, limit), frame_count)
            for values, limit in (
                (residual_db, _MAX_CHANGE_DB),
                (gain_db, _MAX_CHANGE_DB),
                (converted.hz, MAX_HZ),
            )
        )
        shape_db = smooth_frames(analysis.frames.shape_db, 1) + residual_db[..., :band_count]
        return analysis.render_waveforms(hz[..., 0], shape_db, gain_db)


@torch.no_grad()
def compute_profile(
    model: ConversionModel, voice_index: int, speech: SpeechFeatures
) -> dict[str, Tensor]:
    """Return the mean style vector and mean envelope of a voice, from the crops in `speech`."""
    voices = torch.full((len(speech.shape),), voice_index, device=speech.shape.device)
    style = model.style_encoder(speech, voices).mean(0)
    return {
        "style": style.cpu(),
        "usual_db": speech.average_by_loudness(speech.shape_db).mean((0, 1)).cpu(),
    }


def read_profile(profile: VoiceProfile) -> tuple[Tensor, Tensor]:
    """Validate an untrusted `profile`, and return its style vector and mean envelope."""
    style, mean_envelope_db = (
        profile.get(name, torch.empty(0)).float() for name in ("style", "usual_db")
    )
    if (style.shape, mean_envelope_db.shape) != ((STYLE_SIZE,), (BAND_COUNT,)) or not (
        torch.cat([style, mean_envelope_db]).isfinite().all()
    ):
        raise EarmarkError("The stored voice profile is damaged. Fit the trigger again.")
    return style, mean_envelope_db
