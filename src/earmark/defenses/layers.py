"""Per-clip representations from any layer of a network, averaged over time."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from earmark.audio.decoding import Audio
from earmark.errors import EarmarkError, NotApplicableError, UsageError
from earmark.models import Classifier
from earmark.models.external import copy_module
from earmark.training.prediction import extract_embeddings, logits_of

HIDDEN = "hidden"
FIRST_BLOCK = "first-block"
SECOND_BLOCK = "second-block"

_BLOCK_INDICES = {FIRST_BLOCK: 0, SECOND_BLOCK: 1}
_MAX_UNITS = 4096  # bounds memory at 16 KiB per clip
_CHANNELS_LAST = nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.RNNBase, nn.MultiheadAttention


class Layer(NamedTuple):
    """A submodule, and the layout of its output.

    Attributes:
        name: As in `network.named_modules()`.
        batch_axis: The axis that indexes clips.
        time_axis: The axis that is averaged; None if the output has one vector per clip.
    """

    name: str
    batch_axis: int
    time_axis: int | None


class _Output(NamedTuple):
    shape: torch.Size
    channels_last: bool


def resolve_layer(model: Classifier, name: str) -> Layer | None:
    """Return the layer that a `layer` setting selects, or None for `hidden`.

    Raises:
        UsageError: `name` is no layer of `model`. The message lists the layers.
        NotApplicableError: `name` is `hidden` or a block, and `model` has no such layer.
    """
    if name == HIDDEN:
        try:
            model.head()
        except EarmarkError:
            raise NotApplicableError(
                f"layer={HIDDEN} is the input of the last linear layer, and the model has none. "
                f"Set layer={FIRST_BLOCK} or a submodule's name."
            ) from None
        return None
    layers = list_layers(model)
    if name in _BLOCK_INDICES:
        return _find_block(model.network, list(layers.values()), _BLOCK_INDICES[name])
    if name not in layers:
        choices = ", ".join([*_BLOCK_INDICES, HIDDEN, *layers])
        raise UsageError(f"The model has no layer {name!r}. Set layer to one of: {choices}.")
    return layers[name]


def list_layers(model: Classifier) -> dict[str, Layer]:
    """Return the submodules that output a tensor per clip, in the order in which they return."""
    if not model.has_weights:
        return {}
    model = copy_module(model).eval()
    sample_count = round(model.window_s * model.sample_rate)
    outputs = _trace_outputs(model, 2, sample_count)
    more_clips = _trace_outputs(model, 3, sample_count)
    more_samples = _trace_outputs(model, 2, 2 * sample_count)
    layers = {}
    for name, output in outputs.items():
        batch_axes = _find_resized_axes(output, more_clips.get(name))
        if len(batch_axes) != 1 or output.shape[batch_axes[0]] != 2:
            continue
        other_axes = [axis for axis in range(len(output.shape)) if axis != batch_axes[0]]
        time_axis = None
        if len(other_axes) > 1:
            # A network of fixed input length fails before this layer: use torch's convention.
            conventional_axis = other_axes[-2 if output.channels_last else -1]
            resized_axes = _find_resized_axes(output, more_samples.get(name))
            time_axis = resized_axes[-1] if resized_axes else conventional_axis
        layers[name] = Layer(name, batch_axes[0], time_axis)
    return layers


def extract_representation(
    model: Classifier, sounds: Sequence[Audio], layer: Layer | None
) -> Tensor:
    """Return `(clips, units)` on the CPU for a result of `resolve_layer`.

    A submodule that runs several times in one forward pass is read at its first call.
    """
    if layer is None:
        return extract_embeddings(model, sounds)
    batches: list[Tensor | None] = []

    def store_output(_module: nn.Module, _inputs: object, output: object) -> None:
        if batches[-1] is None and (tensor := _get_first_tensor(output)) is not None:
            batches[-1] = _pool_output(tensor, layer)

    with (
        model.register_forward_pre_hook(lambda *_: batches.append(None)),
        model.network.get_submodule(layer.name).register_forward_hook(store_output),
    ):
        logits_of(model, sounds)
    outputs = [batch for batch in batches if batch is not None]
    if len(outputs) < len(batches) or not all(batch.isfinite().all() for batch in outputs):
        raise NotApplicableError(f"layer={layer.name} gives no finite output for some clips.")
    return torch.cat(outputs)


def _find_block(network: nn.Module, layers: list[Layer], block_index: int) -> Layer:
    """Return the innermost recurrent or composite layer at `block_index`, or the last of them.

    Without any, each quarter of `layers` counts as a block.
    """
    if not layers:
        raise NotApplicableError("The model has no submodule whose output a filter could read.")
    blocks: list[Layer] = []
    for layer in layers:
        module = network.get_submodule(layer.name)
        is_composite = (
            not isinstance(module, nn.Sequential)
            and next(module.children(), None) is not None
            and next(module.parameters(), None) is not None
        )
        has_inner_block = any(block.name.startswith(f"{layer.name}.") for block in blocks)
        if (is_composite and not has_inner_block) or isinstance(module, nn.RNNBase):
            blocks.append(layer)
    if not blocks:
        return layers[(block_index + 1) * len(layers) // 4]
    return blocks[min(block_index, len(blocks) - 1)]


@torch.no_grad()
def _trace_outputs(model: Classifier, clip_count: int, sample_count: int) -> dict[str, _Output]:
    """Run silence through `model`, and describe each submodule's first output until any error."""
    outputs: dict[str, _Output] = {}
    channels_last = False

    def record_output(name: str, module: nn.Module, _inputs: object, output: object) -> None:
        nonlocal channels_last
        if next(module.parameters(recurse=False), None) is not None:
            channels_last = isinstance(module, _CHANNELS_LAST) or (
                channels_last and next(module.children(), None) is not None
            )
        if (tensor := _get_first_tensor(output)) is not None:
            outputs.setdefault(name, _Output(tensor.shape, channels_last))

    with ExitStack() as hooks:
        for name, module in model.network.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):  # these take no hooks
                hooks.enter_context(module.register_forward_hook(partial(record_output, name)))
        with suppress(Exception):  # a user's module may reject the length with any error type
            model(torch.zeros(clip_count, sample_count))
    return outputs


def _find_resized_axes(output: _Output, other: _Output | None) -> list[int]:
    if other is None or len(other.shape) != len(output.shape):
        return []
    return [axis for axis, size in enumerate(output.shape) if size != other.shape[axis]]


def _get_first_tensor(output: object) -> Tensor | None:
    """Unwrap the `(output, state)` tuples of recurrent and attention layers."""
    if isinstance(output, tuple | list) and output:
        output = output[0]
    return output if isinstance(output, Tensor) and output.is_floating_point() else None


def _pool_output(output: Tensor, layer: Layer) -> Tensor:
    """Average over time, then average adjacent units until at most `_MAX_UNITS` remain."""
    if layer.time_axis is not None:
        output = output.float().mean(layer.time_axis, keepdim=True)
    units = output.movedim(layer.batch_axis, 0).reshape(output.shape[layer.batch_axis], -1)
    if units.shape[1] > _MAX_UNITS:
        units = F.adaptive_avg_pool1d(units, _MAX_UNITS)
    return units.to("cpu", torch.float32, copy=True)  # a later in-place operation may overwrite it
