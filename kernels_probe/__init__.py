"""Runs inside the interpreter that will serve: Python 3.9+, the standard library and that interpreter's packages."""
