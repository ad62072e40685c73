"""The corpus reader: which files a user's sources stand for, which split each serves, and what they hold.

`file_formats` lists them, and `corpus_files` decides what to read. `documents` and `token_files` then read it.
"""
