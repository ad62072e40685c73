"""The folders of studies and runs: finding work in them, claiming it, mending it and saying how far it has come.

Start at `study_state.py` for a study's folder. `resuming.py` explains how work is picked up again.
"""
