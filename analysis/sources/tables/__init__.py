"""Reading anyone's table of training runs.

`files` turns a file into grids of cells, and `header` picks the grid and the row that hold the table. `columns`
says which column plays which role, and `read` turns the cells into a row for each run.
"""
