"""An ONNX file as an inference-only (black-box) network."""

import math
import re
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from earmark.audio.decoding import PCM16_SCALE
from earmark.errors import EarmarkError
from earmark.models.external import wrap_errors
from earmark.models.formats.unsupported import GRAPH_DEF
from earmark.models.onnx_runtime import (
    MAX_ARENA_BYTES,
    call_with_timeout,
    import_onnxruntime,
    limit_arena,
)
from earmark.options import InputLayout

TIMEOUT_S = 60.0  # to open a file, and to run one batch

_FLOAT_TYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
}
_INT16 = "tensor(int16)"
_AUXILIARY_TYPES = {"tensor(int64)": np.int64, "tensor(int32)": np.int32, "tensor(bool)": np.bool_}
_MASK_NAME = "attention_mask"
_LENGTH_NAME = re.compile(r"(.*_)?len(gth)?s?", re.I)
_MAX_BATCH_VALUES = 2**27  # in one batch
_MAX_AXES = 5
_DISABLED_OPTIMIZERS = ["ConstantFolding", "ConstantFoldingDQ"]  # which allocate outside the arena


class OnnxFile:
    """A file that ONNX Runtime has opened, with one input for the audio or its features.

    No library of custom operators is loaded, and no setting is taken from the file. ONNX Runtime
    refuses external weights that lie outside the file's directory.

    Attributes:
        sizes: The input's size along each axis; None where it is dynamic.
        metadata: The file's own keys and values.
        auxiliary_inputs: Those for each clip's length or attention mask.
    """

    def __init__(self, path: Path) -> None:
        onnxruntime = import_onnxruntime()
        limit_arena()
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.log_severity_level = 4  # failures are raised, and need no log as well
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.load_model_format", "ONNX")
        hint = "It must be ONNX with standard operators, and its weights in its own directory."
        create_session = partial(
            onnxruntime.InferenceSession,
            path.absolute(),
            options,
            ["CPUExecutionProvider"],
            disabled_optimizers=_DISABLED_OPTIMIZERS,
            read_config_from_model=0,
            enable_fallback=0,
        )
        with wrap_errors(f"Cannot open {path}", hint):
            try:
                cancel = partial(options.set_load_cancellation_flag, True)
                self.session = call_with_timeout(create_session, cancel, TIMEOUT_S)
            except TimeoutError:
                raise EarmarkError(
                    f"Opening {path} passed the timeout of {TIMEOUT_S:g} s."
                ) from None
            except Exception as error:
                if path.suffix.lower() == ".pb":  # the suffix of some ONNX files too
                    raise EarmarkError(f"{path} is {GRAPH_DEF}") from error
                raise
            self.metadata: dict[str, str] = self.session.get_modelmeta().custom_metadata_map
        self.path, self._create_run_options = path, onnxruntime.RunOptions
        inputs = self.session.get_inputs()
        self.auxiliary_inputs = [item for item in inputs if _is_auxiliary(item)]
        if len(main_inputs := [item for item in inputs if not _is_auxiliary(item)]) != 1:
            raise EarmarkError(
                f"{path} takes {len(inputs)} inputs, {[item.name for item in inputs[:10]]}. "
                f"Besides the audio, Earmark fills in only an integer length or {_MASK_NAME}. "
                "Export it with the others as constants; for a stateful (streaming) model, in a "
                "form that takes a whole window, with its first state built in."
            )
        (self.input,) = main_inputs
        if self.input.type in ("tensor(int8)", "tensor(uint8)"):
            raise EarmarkError(
                f"{path} takes a quantized input, {self.input.type}, whose scale and zero point "
                "Earmark does not read. Export it with a float input."
            )
        if (
            self.input.type not in (*_FLOAT_TYPES, _INT16)
            or not 0 < len(self.input.shape) <= _MAX_AXES
        ):
            raise EarmarkError(
                f"{path} takes a {self.input.type} of the shape {self.input.shape}. Earmark gives "
                "it floats, such as (clips, samples) or (clips, bands, frames), or int16 samples."
            )
        self.sizes = [n if isinstance(n, int) and n > 0 else None for n in self.input.shape]

    @property
    def sample_count(self) -> int | None:
        """The length of the waveform that it takes, if its input looks like one of fixed length."""
        long_axes = [size for size in self.sizes[1:] or self.sizes if size != 1]
        return long_axes[0] if len(long_axes) == 1 else None

    def run(self, output: str, batch: NDArray[Any], frame_count: int) -> Any:
        """Return the output named `output`, for clips that have `frame_count` frames or samples."""
        feed, clip_count = {self.input.name: batch}, len(batch) if batch.ndim > 1 else 1
        for item in self.auxiliary_inputs:
            if item.name == _MASK_NAME:
                values = np.ones((clip_count, frame_count))
            else:
                values = np.full((clip_count, 1)[: len(item.shape)], frame_count)
            feed[item.name] = values.astype(_AUXILIARY_TYPES[item.type])
        options = self._create_run_options()
        options.log_severity_level = 4
        run = partial(self.session.run, [output], feed, options)
        try:
            return call_with_timeout(run, partial(setattr, options, "terminate", True), TIMEOUT_S)[
                0
            ]
        except TimeoutError:
            raise EarmarkError(
                f"{self.path} passed the timeout of {TIMEOUT_S:g} s for an input of the shape "
                f"{batch.shape}. Its graph may loop without end. If it is only slow, pass a "
                "smaller --batch-size."
            ) from None
        except Exception as error:
            if "is smaller than requested bytes" not in str(error):  # it has no exception class
                raise
            raise EarmarkError(
                f"{self.path} needs more than the limit of {MAX_ARENA_BYTES / 2**30:g} GiB for an "
                f"input of the shape {batch.shape}. Try a smaller --batch-size."
            ) from None


def _is_auxiliary(item: Any) -> bool:
    is_length = _LENGTH_NAME.fullmatch(item.name) and len(item.shape) <= 2
    return item.type in _AUXILIARY_TYPES and bool(is_length or item.name == _MASK_NAME)


class OnnxNetwork(nn.Module):
    """Maps features `(clips, channels, frames)` to the file's scores, `(clips, outputs)`.

    Args:
        file: The model, which always runs on the CPU.
        shape: The channels and frames of a clip.
        class_count: Among several outputs, the first of this size is read; failing that, the first.
        layout: The order of the input's axes; None to infer it from their sizes.
        batch_size: The clips in each run; None for what the file declares.
        waveform_scale: The input value of a full-scale sample; None for 1, or 32768 for int16.

    Attributes:
        is_scale_assumed: Whether `waveform_scale` is a default that may be wrong.
    """

    def __init__(
        self,
        file: OnnxFile,
        shape: tuple[int, int],
        class_count: int,
        layout: InputLayout | None = None,
        batch_size: int | None = None,
        waveform_scale: float | None = None,
    ) -> None:
        super().__init__()
        self.file, self.frame_count = file, shape[1]
        is_waveform, is_int16 = shape[0] == 1, file.input.type == _INT16
        if is_int16 and not is_waveform:
            raise EarmarkError(
                f"{file.path} takes int16, which Earmark gives only as waveform samples. Export "
                "it with a float input."
            )
        self.waveform_scale = waveform_scale or (PCM16_SCALE if is_int16 else 1)
        self.is_scale_assumed = is_waveform and not (waveform_scale or is_int16)
        self.is_batched = len(file.sizes) > 1
        self.batch_size = (file.sizes[0] or batch_size) if self.is_batched else 1
        self.layout, self.clip_shape = _resolve_layout(file, shape, layout)
        if (self.batch_size or 1) * math.prod(shape) > _MAX_BATCH_VALUES:
            raise EarmarkError(f"A batch of {self.batch_size:,} clips is too large to run.")
        outputs = [output for output in file.session.get_outputs() if output.type in _FLOAT_TYPES]
        if not outputs:
            raise EarmarkError(f"{file.path} has no output of floats to read as scores.")
        self.output = min(outputs, key=lambda output: output.shape[-1:] != [class_count]).name

    def forward(self, features: Tensor) -> Tensor:
        if features.requires_grad and torch.is_grad_enabled():
            raise EarmarkError("This needs gradients, which an ONNX file does not give.")
        ordered = features.mT if self.layout == "frames-first" else features
        clips = ordered.detach().float().reshape(-1, *self.clip_shape).cpu()
        scores = [self._run_batch(batch) for batch in clips.split(self.batch_size or len(clips))]
        return torch.cat(scores).to(features.device)

    def _run_batch(self, clips: Tensor) -> Tensor:
        batch_size, file = self.batch_size or len(clips), self.file
        batch = clips[torch.arange(batch_size) % len(clips)].numpy() * self.waveform_scale
        if file.input.type == _INT16:
            batch = np.clip(np.rint(batch), -PCM16_SCALE, PCM16_SCALE - 1).astype(np.int16)
        else:
            batch = batch.astype(_FLOAT_TYPES[file.input.type], copy=False)
        hint = "Check --front-end and --window-s; if it takes one clip only, pass --batch-size 1."
        with wrap_errors(f"{file.path} fails on an input of the shape {batch.shape}", hint):
            scores = file.run(self.output, batch if self.is_batched else batch[0], self.frame_count)
            if batch_size > 1 and len(scores) != batch_size:
                raise ValueError(f"its output has the shape {scores.shape}")
            return torch.tensor(scores, dtype=torch.float32).reshape(batch_size, -1)[: len(clips)]


def _resolve_layout(
    file: OnnxFile, shape: tuple[int, int], layout: InputLayout | None
) -> tuple[InputLayout, tuple[int, ...]]:
    """Return the one order of axes, and the shape of a clip, that fit the file's input."""
    sizes = file.sizes[1:] or file.sizes
    orders: dict[InputLayout, tuple[int, ...]] = {"bands-first": shape, "frames-first": shape[::-1]}
    if shape[0] == 1:
        orders, layout = {"bands-first": shape[1:]}, None
    matches: dict[InputLayout, tuple[int, ...]] = {}
    for order, lengths in orders.items():
        if len(sizes) == 1:
            lengths = (math.prod(lengths),)
        for axes in combinations(range(len(sizes)), len(lengths)):  # other axes have the size 1
            axis_lengths = dict(zip(axes, lengths, strict=True))
            clip_shape = tuple(axis_lengths.get(axis, 1) for axis in range(len(sizes)))
            is_match = all(
                size in (None, length) for size, length in zip(sizes, clip_shape, strict=True)
            )
            if is_match and layout in (None, order):
                matches[order] = clip_shape

    expected = f"{file.path} takes the shape {file.input.shape}"
    if not matches:
        actual = (
            f"{shape[1]} samples" if shape[0] == 1 else f"{shape[0]} bands by {shape[1]} frames"
        )
        raise EarmarkError(
            f"{expected}, and the front end gives {actual}. Describe its input with "
            "--sample-rate, --window-s and --front-end, such as log-mel,n_fft=400,hop=160,bands=40."
        )
    if len(matches) > 1:
        raise EarmarkError(
            f"{expected}, which does not distinguish bands from frames. Pass --layout "
            "bands-first or --layout frames-first."
        )
    return matches.popitem()
