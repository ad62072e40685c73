"""Numbers as people write them."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from analysis.sources.tables import numbers, roles


@given(
    whole=st.integers(0, 10**12),
    cents=st.integers(0, 99),
    group=st.sampled_from(["", ",", " ", "\u202f", "'", "_"]),
    comma=st.booleans(),
)
def test_grouped_numbers_round_trip(whole, cents, group, comma):
    text = f"{whole:,}.{cents:02}".replace(",", group)
    assert numbers.parse(text.translate(str.maketrans(".,", ",.")) if comma else text, "tokens") == float(
        f"{whole}.{cents:02}"
    )


@pytest.mark.parametrize(
    ("text", "role", "value"),
    [
        ("38.7B", "tokens", 38_700_000_000),
        ("1.2 \u00d7 10\u00b9\u2078", "flops", 1.2e18),
        ("10\u00b9\u2078", "flops", 1e18),
        ("10^{18}", "flops", 1e18),
        ("3\u00b710\u207b\u00b3", "lr", 3e-3),
        ("\uff13.\uff12", "loss", 3.2),
        ("1,200E+18", "flops", 1.2e18),
        ("3 EFLOPs", "flops", 3e18),
        ("2 PF-days", "flops", 1.728e20),
        ("1:01:01", "seconds", 3661),
        ("2.5 h", "seconds", 9000),
        ("1.90 \u00b1 0.01", "loss", 1.9),
        ("3.69 (-0.010)", "loss", 3.69),
        ("**3.69** [3.68, 3.70]", "loss", 3.69),
        ("3.69 \u2193", "loss", 3.69),
        ("1,23,45,678", "params", 12_345_678),
    ],
)
def test_notations(text, role, value):
    assert numbers.parse(text, role) == value


@given(st.from_regex(r"[-+]?[0-9]{1,6}\.?[0-9]{0,6}(e[-+]?[0-9]{1,2})?", fullmatch=True))
def test_what_python_reads_as_a_number_is_that_number(text):
    assert numbers.parse(text, "flops", ".") == float(text)


@given(st.text("0123456789.,e-+ kMB'x^()", max_size=12))
def test_any_text_is_a_number_or_a_value_error(text):
    with contextlib.suppress(ValueError):
        assert isinstance(numbers.parse(text, "flops", "."), float)


@pytest.mark.parametrize(
    "text",
    [
        *("1.8.95", "12,34,5", "3 apples", "3.69 (diverged)", "194 (M)", "1e", "2-3", "2.5 3", "1,234 567", "2 x 100"),
        *("3.2\u00b9", "3.2\u2081", "3.2\u2460", "2\u00b2\u2070", "3\u00bd"),
    ],
)
def test_what_is_not_plainly_a_number_is_refused(text):
    with pytest.raises(ValueError, match="is not a number"):
        numbers.parse(text, "loss", ".")


def test_a_loss_has_no_groups_of_digits():
    with pytest.raises(ValueError, match="is not a number"):
        numbers.parse("2 531", "loss", ".", small=True)


def test_a_raised_power_of_ten_is_a_unit_in_a_header():
    assert roles.split_unit("FLOPs (\u00d710\u00b9\u2078)", "flops") == ("flops", 1e18)
