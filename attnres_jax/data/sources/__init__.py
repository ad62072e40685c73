"""The corpus reader: which files a user's sources stand for, which split each serves, and what they hold.

`files` lists them, and `selection` decides what to read. `documents` and `token_files` then read it.
"""
