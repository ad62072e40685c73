"""Reading runs from a study's folder, its published tables or anyone's table, and selecting those to fit."""
