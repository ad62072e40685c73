"""Looking inside a trained run. inspection.py gathers what the other files measure, for `attnres inspect`."""
