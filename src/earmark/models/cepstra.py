"""The MFCC feature extractor of many external models, and the parser of `--front-end`."""

import numpy as np
import torch
from pydantic import Field
from scipy.fft import dct
from torch import Tensor, nn

from earmark.audio.frontends import FRONT_ENDS, FrontEndSpec
from earmark.errors import UsageError, format_unknown_name
from earmark.registry import split_settings


class MFCCSpec(FrontEndSpec):
    """The first `coefficients` of the orthonormal DCT-II of the log-mel, as in librosa."""

    coefficients: int = Field(default=20, ge=1, le=512)

    def build_feature_extractor(self) -> nn.Module:
        if self.coefficients > self.bands:
            raise UsageError(f"{self.bands} bands cannot give {self.coefficients} coefficients.")
        return nn.Sequential(
            super().build_feature_extractor(),
            _DiscreteCosineTransform(self.bands, self.coefficients),
        )


def parse_front_end(text: str, sample_rate: int | None = None) -> FrontEndSpec:
    """Parse a name with any sizes, such as `paper` or `mfcc,n_fft=400,hop=160,coefficients=13`."""
    specs = {**FRONT_ENDS, "log-mel": FRONT_ENDS["fast"], "mfcc": MFCCSpec.from_options()}
    name, sizes = split_settings(text)
    if name not in specs:
        raise UsageError(format_unknown_name("front end", name, specs))
    spec = specs[name]
    keys = [key for key in type(spec).model_fields if key not in ("kind", "sample_rate")]
    for key in sizes:
        if spec.kind == "waveform":
            raise UsageError("A waveform has no sizes: set --sample-rate and --window-s.")
        if key not in keys:
            raise UsageError(format_unknown_name(f"size of {name}", key, keys))
    return spec.from_options(
        **{**dict(spec), **sizes, "sample_rate": sample_rate or spec.sample_rate}
    )


class _DiscreteCosineTransform(nn.Module):
    basis: Tensor

    def __init__(self, bands: int, coefficients: int) -> None:
        super().__init__()
        basis = dct(np.eye(bands), axis=0, norm="ortho")[:coefficients]
        self.register_buffer("basis", torch.from_numpy(basis).float(), persistent=False)

    def forward(self, decibels: Tensor) -> Tensor:
        return self.basis @ decibels
