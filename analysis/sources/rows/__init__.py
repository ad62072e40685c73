"""The steps that work out what each row of a source is. `selection.select` takes them in order.

A *cell* is one size at one budget of tokens. The rows of a variant in a cell may be seeds, tuning trials or copies,
and rows in several cells may be checkpoints of one run. Only seeds are independent evidence.
"""
