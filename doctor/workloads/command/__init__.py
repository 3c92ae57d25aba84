"""Follows a command through its shells, wrappers and containers to the servers that it starts."""
