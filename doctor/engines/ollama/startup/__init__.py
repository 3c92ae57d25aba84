"""Ollama's dry run: the installed server, with a store of its own, loads copies that have no values."""
