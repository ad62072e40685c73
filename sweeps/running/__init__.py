"""Training the runs that a study's folder lacks, and stopping and resuming them.

Start at `sweep.py` for a study and at `single_run.py` for one run. `resuming.py` explains how work is picked up again.
"""
