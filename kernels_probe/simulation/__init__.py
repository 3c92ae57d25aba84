"""Lets an engine's real start-up run with pretended GPUs, hollow weights and no network.

`driver.py` says what an engine has to supply. Every stand-in class has "Pretended" in its name, which is how `blame`
knows an error that speaks of one.
"""
