"""Which run trains on which devices and when, for a sweep and for the plan that foretells it.

`shares.py` says how many devices each size gets, and `queue.py` which run goes next. The driver and `simulate.py`
follow the same two, one in real time and one on paper.
"""
