"""Puts a deployment's ranks on machines, and its neighbours beside it."""
