"""Finds the cause of a failure in its messages."""
