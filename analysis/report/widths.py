"""The widths at which figures are drawn. They stand apart from the figures, which load Matplotlib."""

from attnres_jax.base.errors import UserError

# In inches: one column and both columns of a two-column paper.
COLUMN_WIDTH = 3.25
PAGE_WIDTH = 6.75
_NARROWEST = 2.5
_WIDEST = 30


def check_width(width: float) -> None:
    """Refuses a width at which no figure is legible, or one that was given in millimetres or points."""
    if not _NARROWEST <= width <= _WIDEST:
        raise UserError(
            f"--figure-width must be {_NARROWEST} to {_WIDEST} inches, got {width:g}. "
            f"A paper's column has about {COLUMN_WIDTH}, and its page {PAGE_WIDTH}."
        )
