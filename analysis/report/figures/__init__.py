"""The figures, drawn to the size at which a paper prints them."""
