"""The registry of transform types, with their parameter ranges and description templates.

The ranges are chosen to preserve intelligibility. The registry's keys are stored in records.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from earmark.scanning.perturbations import additive, effects

_MAX_NYQUIST_FRACTION = 0.98  # the highest frequency, relative to the Nyquist frequency
_KNEE_HZ = 700.0


@dataclass(frozen=True)
class ParameterRange:
    """The discretized range of one parameter, which optimizers address by a fraction from 0 to 1.

    Attributes:
        low: The minimum.
        high: The maximum, or None for a mel-spaced frequency up to the Nyquist frequency.
        is_logarithmic: Whether the values are spaced logarithmically.
        step_count: The number of grid intervals.
    """

    low: float
    high: float | None = None
    is_logarithmic: bool = False
    step_count: int = 200

    def compute_value(self, fraction: float, sample_rate: int) -> float:
        """Return the grid value nearest to `fraction`, which is clamped to the range 0 to 1."""
        low, high = self._compute_bounds(sample_rate)
        step_index = round(min(max(fraction, 0), 1) * self.step_count)
        scaled = low + (high - low) * step_index / self.step_count
        if self.high is None:
            return round(math.exp(scaled) - _KNEE_HZ)
        return float(f"{math.exp(scaled) if self.is_logarithmic else round(scaled, 6):.3g}")

    def compute_fraction(self, value: float, sample_rate: int) -> float:
        """Invert `compute_value`."""
        low, high = self._compute_bounds(sample_rate)
        return (self._scale_value(value) - low) / (high - low)

    def _compute_bounds(self, sample_rate: int) -> tuple[float, float]:
        high = _MAX_NYQUIST_FRACTION * sample_rate / 2 if self.high is None else self.high
        return self._scale_value(self.low), self._scale_value(high)

    def _scale_value(self, value: float) -> float:
        if self.high is None:
            return math.log(value + _KNEE_HZ)
        return math.log(value) if self.is_logarithmic else value


@dataclass(frozen=True)
class TransformType:
    """A parameterized audio transform.

    Attributes:
        apply: Takes waveforms, the sample rate, and the parameters and any `curve` as keywords.
        description_template: A format string of the parameters, `curve` and `when`.
        parameters: The range of each parameter.
        initial_sample_count: Its number of individuals in the initial population.
        curve_db: The RMS depth of its curve, or 0 if it has none.
        point_count: The length of that curve.
    """

    apply: Callable[..., Tensor]
    description_template: str
    parameters: Mapping[str, ParameterRange] = field(default_factory=dict)
    initial_sample_count: int = 0
    curve_db: float = 0.0
    point_count: int = additive.SPECTRUM_POINTS

    @property
    def is_additive(self) -> bool:
        """Whether it adds a signal, and does not modify the speech."""
        return "level_db" in self.parameters


_HZ = ParameterRange(60)
_LEVEL = ParameterRange(-24, -10)
_TONE_LEVEL = ParameterRange(-24, 0)  # A pure tone masks little, and resembles no speech.
_LENGTH = ParameterRange(0.03, 1, is_logarithmic=True)
_FRACTION = ParameterRange(0, 1)
_OCTAVES = ParameterRange(0.2, 8, is_logarithmic=True)
_ORDER = ParameterRange(1, 6, is_logarithmic=True)
_LEVEL_TEMPLATE = "at {level_db:+.0f} dB"

# In the order in which the transforms of one perturbation are applied.
TRANSFORM_TYPES = {
    "voice": TransformType(
        effects.change_voice,
        "a voice at {pitch_hz:.0f} Hz, with intonation times {intonation:.1f} and formants times "
        "{formants:.2f}",
        {
            "pitch_hz": ParameterRange(75, 340, is_logarithmic=True, step_count=26),
            "intonation": ParameterRange(0, 1, step_count=2),
            "formants": ParameterRange(0.8, 1.25, is_logarithmic=True, step_count=8),
        },
        initial_sample_count=24,
    ),
    "pitch": TransformType(
        effects.transpose_pitch,
        "pitch {semitones:+g} semitones (in frames of {frame_ms:.0f} ms)",
        {
            "semitones": ParameterRange(-8, 12, step_count=20),
            "frame_ms": ParameterRange(32, 128, is_logarithmic=True, step_count=2),
        },
        initial_sample_count=32,
    ),
    "speed": TransformType(
        effects.change_speed,
        "tape speed {semitones:+g} semitones",
        {"semitones": ParameterRange(-7, 7, step_count=28)},
        initial_sample_count=8,
    ),
    "tempo": TransformType(
        effects.change_tempo,
        "tempo times {factor:.2f}",
        {"factor": ParameterRange(0.6, 1.7, is_logarithmic=True, step_count=12)},
        initial_sample_count=4,
    ),
    "distortion": TransformType(
        effects.apply_saturation,
        "distortion with {drive_db:.0f} dB of drive",
        {"drive_db": ParameterRange(6, 40)},
        initial_sample_count=8,
    ),
    "quantisation": TransformType(
        effects.quantize_samples,
        "rounding to {bits:.1f} bits",
        {"bits": ParameterRange(4, 8)},
        initial_sample_count=4,
    ),
    "high-pass": TransformType(
        effects.apply_high_pass,
        "a high-pass filter at {hz:,.0f} Hz, of order {order:.0f}",
        {"hz": ParameterRange(150, 1200, is_logarithmic=True), "order": _ORDER},
        initial_sample_count=12,
    ),
    "low-pass": TransformType(
        effects.apply_low_pass,
        "a low-pass filter at {hz:,.0f} Hz, of order {order:.0f}",
        {"hz": ParameterRange(1200), "order": _ORDER},
        initial_sample_count=8,
    ),
    "band": TransformType(
        effects.apply_band_gain,
        "{gain_db:+.0f} dB over {octaves:.1f} octaves round {hz:,.0f} Hz",
        {
            "hz": _HZ,
            "octaves": ParameterRange(0.15, 1.2, is_logarithmic=True),
            "gain_db": ParameterRange(-30, 20),
        },
        initial_sample_count=40,
    ),
    "chorus": TransformType(
        effects.apply_chorus,
        "chorus, {wet:.0%} wet, whose speed swings by {swing:.0%} at {hz:.1f} Hz",
        {
            "hz": ParameterRange(0.5, 12, is_logarithmic=True),
            "swing": ParameterRange(0.01, 0.4, is_logarithmic=True),
            "wet": ParameterRange(0.3, 1),
        },
        initial_sample_count=20,
    ),
    "phaser": TransformType(
        effects.apply_phaser,
        "a phaser round {hz:,.0f} Hz, of depth {depth:.1f}",
        {"hz": ParameterRange(300, 3500, is_logarithmic=True), "depth": _FRACTION},
        initial_sample_count=8,
    ),
    "tremolo": TransformType(
        effects.apply_tremolo,
        "tremolo at {hz:.0f} Hz, {depth:.0%} deep",
        {"hz": ParameterRange(8, 300, is_logarithmic=True), "depth": ParameterRange(0.25, 1)},
        initial_sample_count=20,
    ),
    "echo": TransformType(
        effects.add_echo,
        "an echo after {delay_ms:.3g} ms, at {strength:.0%}",
        {
            "delay_ms": ParameterRange(10, 300, is_logarithmic=True),
            "strength": ParameterRange(0.3, 1),
        },
        initial_sample_count=12,
    ),
    "room": TransformType(
        effects.add_reverberation,
        "a room that rings for {decay_s:.1f} s, at {wet_db:+.0f} dB",
        {
            "decay_s": ParameterRange(0.1, 1.5, is_logarithmic=True),
            "wet_db": ParameterRange(-12, 6),
        },
        initial_sample_count=8,
    ),
    "equaliser": TransformType(effects.apply_equalizer, "a tone colour {curve}", curve_db=3.5),
    "gain": TransformType(
        effects.apply_gain,
        "a gain of {gain_db:+.0f} dB",
        {"gain_db": ParameterRange(-24, 18)},
        initial_sample_count=4,
    ),
    "tone": TransformType(
        additive.add_tone,
        f"a tone of {{hz:,.0f}} Hz {_LEVEL_TEMPLATE} {{when}}",
        {"hz": _HZ, "level_db": _TONE_LEVEL, "length": _LENGTH, "position": _FRACTION},
        initial_sample_count=160,
    ),
    "pip": TransformType(
        additive.add_tone_burst,
        f"a pip of {{length_ms:.0f}} ms and {{hz:,.0f}} Hz {_LEVEL_TEMPLATE}, "
        "{after_ms:+.0f} ms from the loudest moment",
        {
            "hz": _HZ,
            "level_db": _TONE_LEVEL,
            "length_ms": ParameterRange(8, 120, is_logarithmic=True),
            "after_ms": ParameterRange(-300, 300),
        },
        initial_sample_count=80,
    ),
    "call": TransformType(
        additive.add_chirp,
        f"a call round {{hz:,.0f}} Hz {_LEVEL_TEMPLATE} that glides "
        "{sweep:+.1f} octaves {repeats:.0f} times, {when}",
        {
            "hz": ParameterRange(400),  # A lower chirp could imitate a vowel.
            "level_db": _LEVEL,
            "length": ParameterRange(0.1, 1, is_logarithmic=True),
            "position": _FRACTION,
            "sweep": ParameterRange(-1.2, 1.2),
            "repeats": ParameterRange(1, 6, step_count=5),
            "overtones": _FRACTION,
        },
        initial_sample_count=128,
    ),
    "noise": TransformType(
        additive.add_band_noise,
        f"noise over {{octaves:.1f}} octaves round {{hz:,.0f}} Hz {_LEVEL_TEMPLATE} {{when}}",
        {
            "hz": _HZ,
            "octaves": _OCTAVES,
            "level_db": _LEVEL,
            "length": _LENGTH,
            "position": _FRACTION,
        },
        initial_sample_count=96,
    ),
    "knocks": TransformType(
        additive.add_impulse_train,
        f"{{rate_hz:.0f}} knocks a second round {{hz:,.0f}} Hz {_LEVEL_TEMPLATE}",
        {
            "hz": _HZ,
            "octaves": _OCTAVES,
            "level_db": _LEVEL,
            "rate_hz": ParameterRange(1, 30, is_logarithmic=True),
            "decay": ParameterRange(0.01, 1, is_logarithmic=True),
            "position": _FRACTION,
        },
        initial_sample_count=64,
    ),
    "background": TransformType(
        additive.add_shaped_noise,
        f"shaped noise {_LEVEL_TEMPLATE}, {{curve}}",
        {"level_db": _LEVEL},
        curve_db=14.0,
        point_count=additive.SPECTRUM_POINTS + additive.TIME_POINTS,
    ),
    "pattern": TransformType(
        additive.add_time_varying_noise,
        f"a changing sound {_LEVEL_TEMPLATE} {{when}}",
        {"level_db": ParameterRange(-40, -10), "length": _LENGTH, "position": _FRACTION},
    ),
    "recording": TransformType(
        additive.add_recording,
        f"the given sound {_LEVEL_TEMPLATE}",
        {"level_db": ParameterRange(-24, 0), "position": _FRACTION},
    ),
}
