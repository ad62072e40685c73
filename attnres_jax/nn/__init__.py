"""The pieces that both the backbone and the residual schemes are built from."""
