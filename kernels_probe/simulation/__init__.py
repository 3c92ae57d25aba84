"""Lets an engine's real start-up run with simulated GPUs, meta weights (which have no values) and no network.

`driver.py` says what an engine has to supply. Every stand-in class has "Simulated" in its name, which is how `blame`
knows an error that speaks of one.
"""
