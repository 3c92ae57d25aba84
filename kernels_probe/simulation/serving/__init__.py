"""Runs a server's own command, with its own processes, and asks it through its routes. Nothing here knows an engine."""
