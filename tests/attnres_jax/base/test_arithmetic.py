import math
from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from attnres_jax.base.arithmetic import ceil_div, next_power_of_two, round_up


@given(st.integers(0, 2**70), st.integers(1, 2**40))
def test_rounding_up_agrees_with_exact_fractions(count, divisor):
    assert ceil_div(count, divisor) == math.ceil(Fraction(count, divisor))
    assert round_up(count, divisor) % divisor == 0
    assert 0 <= round_up(count, divisor) - count < divisor


@given(st.integers(1, 2**70))
def test_the_next_power_of_two_is_the_first_that_is_large_enough(count):
    assert next_power_of_two(count) == next(2**exponent for exponent in range(71) if 2**exponent >= count)
