"""Loads the real weights, and asks the model. The doctor imports the modules that need no torch."""
