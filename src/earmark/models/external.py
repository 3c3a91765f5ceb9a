"""External networks: copying them, adapting their inputs and outputs, and validating them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from earmark.audio.frontends import FrontEndSpec
from earmark.errors import EarmarkError
from earmark.models.classifier import Classifier
from earmark.options import Outputs
from earmark.progress import log_info

_TEST_AMPLITUDES = (0.0, 0.001, 0.01, 0.03, 0.1, 0.3, 1.0)
_PROBABILITY_TOLERANCE = 1e-3


@contextmanager
def wrap_errors(description: str, hint: str = "") -> Iterator[None]:
    """Re-raise any exception from external code as an `EarmarkError`, chained to the original."""
    try:
        yield
    except EarmarkError:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        first_paragraph = str(cause).strip().partition("\n\n")[0][:500]
        text = " ".join(
            "".join(c if c.isprintable() else " " for c in first_paragraph).split()
        ).rstrip(".")
        raise EarmarkError(
            f"{description} ({type(cause).__name__}: {text}). {hint}".strip()
        ) from error


def copy_module[Module: nn.Module](module: Module) -> Module:
    """Return a copy on the CPU, so that the user's object keeps its weights, mode and device."""
    with wrap_errors(f"Cannot copy the {type(module).__name__} object", "Pass its class instead."):
        return copy.deepcopy(module).cpu()


def make_frozen_copy[Module: nn.Module](module: Module, device: torch.device) -> Module:
    """Return a copy in evaluation mode, which is differentiable only in its input."""
    module = copy_module(module).to(device).eval().requires_grad_(False)
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):  # cuDNN has gradients only in training mode
            layer.train().dropout = 0.0
    return module


def register_input_adapter(module: nn.Module, front_end: FrontEndSpec) -> nn.Module:
    """Make a plain module receive contiguous `(clips, samples)` or `(clips, bands, frames)`.

    A hook, unlike a wrapper, leaves the `state_dict` keys unchanged.
    """
    module.register_forward_pre_hook(
        _adapt_waveforms if front_end.kind == "waveform" else _adapt_features
    )
    return module


def make_test_inputs(classifier: Classifier) -> Tensor:
    """Return uniform noise at each of `_TEST_AMPLITUDES`, `(clips, samples)`."""
    shape = len(_TEST_AMPLITUDES), round(classifier.window_s * classifier.sample_rate)
    noise = 2 * torch.rand(shape, generator=torch.Generator().manual_seed(0)) - 1
    return noise * torch.tensor(_TEST_AMPLITUDES)[:, None]


def check_outputs(classifier: Classifier) -> None:
    """Raise unless the forward pass succeeds and returns one logit for each label."""
    with torch.no_grad():
        _check_shape(classifier, _run_test_inputs(classifier.eval()))


def check_trainable(classifier: Classifier) -> None:
    """Run `check_outputs`, then raise unless a backward pass succeeds on a copy."""
    check_outputs(classifier)
    training_copy = copy_module(classifier).train()
    with torch.enable_grad():
        _check_shape(training_copy, logits := _run_test_inputs(training_copy))
        if not logits.requires_grad:
            raise EarmarkError("The model has nothing to train: no gradient reaches its weights.")
        with wrap_errors("The model's backward pass fails"):
            logits.sum().backward()


def register_logits_adapter(classifier: Classifier, outputs: Outputs | None) -> None:
    """Add a hook that converts a trained network's outputs to one logit for each label.

    Args:
        classifier: Its network may return probabilities, or one score for the second of 2 labels.
        outputs: The output type. If None, it is inferred from the outputs for `make_test_inputs`.
    """
    with torch.no_grad():
        scores = _run_test_inputs(classifier.eval())
    if scores.ndim and len(scores) == len(_TEST_AMPLITUDES):
        scores = scores.reshape(len(scores), -1)
        is_single_output = scores.shape[1] == 1 and len(classifier.labels) == 2
        if outputs is None:
            is_normalized = is_single_output or bool(
                ((scores.sum(1) - 1).abs() < _PROBABILITY_TOLERANCE).all()
            )
            outputs = (
                "probabilities" if is_normalized and _is_in_unit_interval(scores) else "logits"
            )
            if is_single_output:
                log_info(
                    f"Reading the one output as {outputs} of {classifier.labels[1]!r} (--outputs)."
                )
        classifier.network.register_forward_hook(
            _LogitsHook(is_single_output, outputs == "probabilities")
        )
    check_outputs(classifier)


class _LogitsHook:
    def __init__(self, is_single_output: bool, is_probability: bool) -> None:
        self.is_single_output, self.is_probability = is_single_output, is_probability

    def __call__(self, _: nn.Module, __: tuple[Tensor], scores: Tensor) -> Tensor:
        scores = scores.reshape(scores.shape[0], -1).float()
        if self.is_single_output:
            negative_scores = 1 - scores if self.is_probability else torch.zeros_like(scores)
            scores = torch.cat([negative_scores, scores], dim=1)
        if not self.is_probability:
            return scores
        if not torch.compiler.is_exporting() and not _is_in_unit_interval(scores):
            raise EarmarkError("The model's outputs are not from 0 to 1. Pass --outputs logits.")
        return scores.clamp_min(1e-30).log()


def _is_in_unit_interval(scores: Tensor) -> bool:
    return not ((scores < -_PROBABILITY_TOLERANCE) | (scores > 1 + _PROBABILITY_TOLERANCE)).any()


def _adapt_waveforms(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].flatten(1).contiguous()


def _adapt_features(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].contiguous()


def _run_test_inputs(classifier: Classifier) -> Tensor:
    features = classifier.feature_extractor(waveforms := make_test_inputs(classifier))
    inputs = f"features (clips, bands, frames) = {tuple(features.shape)}"
    if classifier.front_end.kind == "waveform":
        inputs = f"waveforms (clips, samples) = {tuple(waveforms.shape)}"
    hint = "If it expects another input, set --front-end or --window-s."
    with wrap_errors(f"The model fails on {inputs} at {classifier.sample_rate} Hz", hint):
        outputs = classifier.network(features)
    if not isinstance(outputs, Tensor) or not outputs.is_floating_point():
        kind = outputs.dtype if isinstance(outputs, Tensor) else type(outputs).__name__
        raise EarmarkError(f"The model must return one tensor of logits, not a {kind}.")
    return outputs


def _check_shape(classifier: Classifier, outputs: Tensor) -> None:
    if outputs.shape != (expected := (len(_TEST_AMPLITUDES), len(classifier.labels))):
        labels = ", ".join(classifier.labels[:10]) + (", ..." if classifier.labels[10:] else "")
        raise EarmarkError(
            f"For {expected[0]} clips the model returns the shape {tuple(outputs.shape)}, not "
            f"{expected}. It needs one output for each of the {expected[1]} labels ({labels})."
        )
