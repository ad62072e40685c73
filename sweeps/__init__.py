"""Studies, the sweep driver and the `attnres` command. The modules here are internal.

`planning` turns a study file into runs, `running` trains and resumes them, `launchers` hands them to a scheduler, and
`cli` is the command line over all three.
"""
