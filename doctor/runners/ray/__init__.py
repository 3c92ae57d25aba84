"""Reaches the nodes of a Ray cluster."""
