"""What residual schemes cost in time and memory, each against PreNorm in the same process."""
