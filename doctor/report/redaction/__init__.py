"""Keeps secrets, and the names of people and machines, out of all that is shown."""
