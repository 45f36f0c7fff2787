"""Time, traffic and memory on a target. `estimate.py` puts the parts together."""
