"""Scaling laws. Each form takes one variant's runs and returns a `Fit`; `forms.py` lists them."""
