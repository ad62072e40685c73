"""Reading anyone's table of training runs.

`formats` turns a file into grids of cells, and `header` picks the grid and the row that hold the table. Our own
tables leave here, for `study_schema`. For the others, `columns` says which column plays which role, `guessing` turns
the cells into a row for each run, and `sanity_checks` refuses what would be misread.
"""
