"""Starts a server or finds a running one, and asks it the warm-up's prompts."""
