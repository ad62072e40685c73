"""Training the runs that a study's folder lacks, with a driver and its workers.

Start at `sweep.py` for a study and at `single_run.py` for one run. The worker itself is `sweeps/worker.py`.
"""
