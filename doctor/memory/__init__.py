"""How much memory a model takes as an engine holds it."""
