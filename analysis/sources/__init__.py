"""Reading runs from a study's folder, its tables or anyone's table, and selecting those to fit.

`reading.read_source` gives `Runs`, which holds what the source says. `selection.select` works out what each row is,
by the steps in `rows`, and gives a `Selection` of the runs that may be compared.
"""
