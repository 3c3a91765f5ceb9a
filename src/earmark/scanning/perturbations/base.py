"""A perturbation: a sequence of transforms that can be applied, mutated and stored as JSON."""

from collections.abc import Iterable
from typing import Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from earmark.errors import format_unknown_name
from earmark.records import FrozenModel
from earmark.scanning.perturbations.additive import SPECTRUM_POINTS
from earmark.scanning.perturbations.catalog import TRANSFORM_TYPES
from earmark.scanning.perturbations.effects import compute_curve_frequencies

_APPLICATION_ORDER = {name: index for index, name in enumerate(TRANSFORM_TYPES)}
_SAMPLED_TYPES = [name for name in TRANSFORM_TYPES if name not in ("pattern", "recording")]


class Transform(FrozenModel):
    """A transform type with values for its parameters.

    Attributes:
        type_name: A key of `TRANSFORM_TYPES`.
        parameters: A value for each parameter of that type.
        curve: A spectrum in dB, at mel-spaced points from 0 Hz to the model's Nyquist frequency.
            For `background`, an envelope follows; for `pattern`, further spectra. For `recording`,
            samples at the model's sample rate.
    """

    type_name: str
    parameters: dict[str, float] = Field(default_factory=dict)
    curve: tuple[float, ...] = ()

    @model_validator(mode="after")
    def _check_parameters(self) -> Self:
        if self.type_name not in TRANSFORM_TYPES:
            raise ValueError(format_unknown_name("transform type", self.type_name, TRANSFORM_TYPES))
        if self.parameters.keys() != (names := TRANSFORM_TYPES[self.type_name].parameters.keys()):
            raise ValueError(f"{self.type_name} takes {', '.join(names) or 'no parameters'}")
        return self

    def __hash__(self) -> int:
        parameters = sorted(self.parameters.items())
        return hash((self.type_name, *parameters, self.curve[:SPECTRUM_POINTS]))

    @classmethod
    def from_fractions(cls, type_name: str, fractions: Iterable[float], sample_rate: int) -> Self:
        """Build a transform from each parameter's fraction of its range, from 0 to 1."""
        pairs = zip(TRANSFORM_TYPES[type_name].parameters.items(), fractions, strict=True)
        parameters = {
            name: parameter_range.compute_value(float(fraction), sample_rate)
            for (name, parameter_range), fraction in pairs
        }
        return cls(type_name=type_name, parameters=parameters)

    @classmethod
    def sample_random(cls, type_name: str, rng: np.random.Generator, sample_rate: int) -> Self:
        """Sample uniform parameters and, if the type has one, a piecewise linear curve."""
        transform_type = TRANSFORM_TYPES[type_name]
        fractions = rng.random(len(transform_type.parameters))
        transform = cls.from_fractions(type_name, fractions, sample_rate)
        if not (depth_db := transform_type.curve_db):
            return transform
        point_count = transform_type.point_count
        knots = rng.normal(0, depth_db * rng.uniform(0.5, 1.5), rng.integers(3, point_count))
        positions = np.linspace(0, len(knots) - 1, point_count)
        return transform.replace_curve(np.interp(positions, np.arange(len(knots)), knots))

    def replace_curve(self, curve: Iterable[float]) -> Self:
        """Return a copy with `curve`, rounded to 0.1 dB."""
        return self.replace(curve=tuple(round(float(decibels), 1) for decibels in curve))

    def compute_fractions(self, sample_rate: int) -> np.ndarray:
        """Return each parameter's fraction of its range."""
        return np.array(
            [
                parameter_range.compute_fraction(self.parameters[name], sample_rate)
                for name, parameter_range in TRANSFORM_TYPES[self.type_name].parameters.items()
            ]
        )

    def mutate_parameters(
        self, rng: np.random.Generator, sample_rate: int, std: float | np.ndarray
    ) -> Self:
        """Add Gaussian noise to each parameter. `std` is a fraction of the parameter's range."""
        fractions = rng.normal(self.compute_fractions(sample_rate), std)
        mutated = self.from_fractions(self.type_name, fractions, sample_rate)
        return self.replace(parameters=mutated.parameters)

    def __call__(self, waveforms: Tensor, sample_rate: int) -> Tensor:
        """Apply the transform to `waveforms`, `(clips, samples)`."""
        curve = {"curve": waveforms.new_tensor(self.curve)} if self.curve else {}
        apply = TRANSFORM_TYPES[self.type_name].apply
        return apply(waveforms, sample_rate, **self.parameters, **curve)

    def format_description(self, sample_rate: int) -> str:
        """Return a description for reports."""
        transform_type, shape = TRANSFORM_TYPES[self.type_name], ""
        if transform_type.curve_db:
            curve = torch.tensor(self.curve[:SPECTRUM_POINTS])
            hz = compute_curve_frequencies(len(curve), sample_rate)
            shape = (
                f"with {curve.std(correction=0):.0f} dB of peaks and dips, highest at "
                f"{hz[curve.argmax()]:,.0f} Hz and lowest at {hz[curve.argmin()]:,.0f} Hz"
            )
        length, position = self.parameters.get("length", 1), self.parameters.get("position", 0)
        span = f"for {length:.0%} of the clip, {position:.0%} of the way through"
        when = "throughout" if round(length, 2) == 1 else span
        return transform_type.description_template.format(**self.parameters, curve=shape, when=when)


class Perturbation(FrozenModel):
    """Transforms that are applied in order. An empty sequence is the identity."""

    transforms: tuple[Transform, ...] = ()

    @classmethod
    def from_transforms(cls, *transforms: Transform) -> Self:
        """Sort `transforms` as in `TRANSFORM_TYPES`: voice first, additive types last."""
        ordered = sorted(transforms, key=lambda transform: _APPLICATION_ORDER[transform.type_name])
        return cls(transforms=tuple(ordered))

    @classmethod
    def sample_random(
        cls, rng: np.random.Generator, sample_rate: int, transform_count: int = 1
    ) -> Self:
        """Sample `transform_count` transforms of distinct, uniformly chosen types."""
        type_names = rng.choice(_SAMPLED_TYPES, transform_count, replace=False)
        transforms = (Transform.sample_random(str(name), rng, sample_rate) for name in type_names)
        return cls.from_transforms(*transforms)

    def mutate_parameters(
        self, rng: np.random.Generator, sample_rate: int, std: float = 0.05
    ) -> Self:
        """Return a copy in which every transform's parameters are mutated."""
        mutated = (item.mutate_parameters(rng, sample_rate, std) for item in self.transforms)
        return self.replace(transforms=tuple(mutated))

    def __call__(self, waveforms: Tensor, sample_rate: int) -> Tensor:
        """Apply the transforms to `waveforms`, `(clips, samples)`, and clamp to full scale."""
        for transform in self.transforms:
            waveforms = transform(waveforms, sample_rate)
        return waveforms.clamp(-1, 1)

    def format_description(self, sample_rate: int) -> str:
        """Return a description for reports."""
        descriptions = (transform.format_description(sample_rate) for transform in self.transforms)
        return "; ".join(descriptions) or "no change"
