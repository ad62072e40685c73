"""Reading anyone's table of training runs.

`formats` turns a file into grids of cells, and `header` picks the grid and the row that hold the table. Our own
tables leave here, for `study_tables`. For the others, `columns` says which column plays which role, `read` turns the
cells into a row for each run, and `refusals` stops what would be misread.
"""
