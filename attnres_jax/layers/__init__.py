"""The backbone's sublayers and their parts."""
