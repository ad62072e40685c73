"""Which run trains on which devices and when, for a sweep and for the plan that foretells it.

`shares.py` says how many devices each size gets, and `backlog.py` which run goes next. The driver and `timetable.py`
follow the same two, one in real time and one on paper.
"""
