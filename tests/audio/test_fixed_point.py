import torch
from hypothesis import given
from hypothesis import strategies as st

from earmark.audio.envelope import _sum_bands
from earmark.audio.fixed_point import get_fractional_part, get_integer_part, to_fixed_point


@given(st.floats(-(2.0**26), 2.0**26, width=32))
def test_integer_and_fractional_parts_sum_to_the_value(value):
    fixed = to_fixed_point(torch.tensor(value))
    fraction = get_fractional_part(fixed).item()
    assert 0 <= fraction <= 1
    assert abs(get_integer_part(fixed).item() + fraction - value) < 1e-7


def test_cumulative_sum_matches_float64_over_a_million_terms():
    increments = 0.004 + 0.02 * torch.rand(10**6, generator=torch.Generator().manual_seed(0))
    expected = increments.cumsum(0, dtype=torch.float64)
    actual = to_fixed_point(increments).cumsum(0)
    assert torch.equal(get_integer_part(actual), expected.long())
    assert torch.equal(get_fractional_part(actual), expected.frac().float())


def test_sum_bands_resolves_a_band_120_db_below_its_frame():
    powers = torch.tensor([[1e4, 1e-8, 2e-8, 4e-8, 8e-8], [0, 0, 0, 0, 0]])
    low, high = torch.tensor([[0.5, 2.0]] * 2), torch.tensor([[2.25, 4.0]] * 2)
    expected = torch.tensor([[3.5e-8, 12e-8], [0, 0]])
    torch.testing.assert_close(_sum_bands(powers, low, high), expected, rtol=1e-5, atol=0)
