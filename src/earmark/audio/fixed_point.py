"""Fixed-point numbers in int64, for cumulative sums that need more precision than float32.

Every device has int64, whereas `mps` has no float64. Sums and differences are exact. Gradients do
not flow through these numbers.
"""

from torch import Tensor

FRACTION_BITS = 36  # leaves 27 bits for the integer part
ONE = 1 << FRACTION_BITS


def to_fixed_point(values: Tensor) -> Tensor:
    """Convert floating-point `values`, each under 2**27 in magnitude."""
    return (values * float(ONE)).long()


def get_integer_part(values: Tensor) -> Tensor:
    """Return the floor of fixed-point `values`, as int64."""
    return values >> FRACTION_BITS


def get_fractional_part(values: Tensor) -> Tensor:
    """Return fixed-point `values` minus their floor, as float32."""
    return (values & (ONE - 1)).float().div_(ONE)
