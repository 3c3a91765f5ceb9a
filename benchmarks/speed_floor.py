"""A lower bound on training time: counted FLOPs divided by a device's measured throughput."""

import math
from functools import cache

import timing
import torch
from speed_parts import build_untrained, synchronize
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from earmark.devices import use_mixed_precision
from earmark.options import RecipeName


@cache
def count_flops(model: str, recipe: RecipeName) -> float:
    """Count the operations in the matrix products and convolutions of training on one clip."""
    classifier, _ = build_untrained(model, recipe, torch.device("cpu"))
    # Fused kernels for recurrence and attention hide their products from the counter.
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False, custom_mapping=_CUSTOM_FLOP_COUNTERS) as counter,
    ):
        classifier(torch.zeros(2, classifier.sample_rate)).sum().backward()
    return counter.get_total_flops() / 2


def _count_convolution_backward(
    gradient: torch.Size, _: object, weight: torch.Size, *rest, **__
) -> int:
    """Count as torch does, but mindful of groups: each gradient costs what the forward pass did."""
    return sum(rest[-1][:2]) * 2 * math.prod(gradient) * math.prod(weight[1:])


_CUSTOM_FLOP_COUNTERS = {torch.ops.aten.convolution_backward: _count_convolution_backward}


@cache
def measure_peak_flops(device: torch.device, half_precision: bool) -> float:
    """Measure operations a second in a large matrix product, at the precision of training."""
    size = 8192 if device.type == "cuda" else 1536
    matrix = torch.randn(size, size, device=device)
    with use_mixed_precision(device, enabled=half_precision):
        matrix = matrix.to((matrix[:1] @ matrix).dtype)

    def multiply() -> None:
        matrix @ matrix
        synchronize(device)

    # cuDNN runs float32 networks on the tensor cores, so the floor must be allowed them too.
    previous_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else previous_precision)
    (best,) = timing.time_best_of([multiply], 5)
    torch.set_float32_matmul_precision(previous_precision)
    return 2 * size**3 / best
