"""Studies, the sweep driver and the `attnres` command. The modules here are internal."""
