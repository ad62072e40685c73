"""Corpora, the token store, and batches."""
