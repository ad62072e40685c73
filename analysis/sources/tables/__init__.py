"""Reading anyone's table of runs: bytes -> sheet -> columns with roles -> tidy rows."""
