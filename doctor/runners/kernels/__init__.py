"""Runs each kernel that a plan will use, and a cut-down copy of its model."""
