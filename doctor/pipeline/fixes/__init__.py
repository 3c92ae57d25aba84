"""Finds the nearest settings that pass, by judging them."""
