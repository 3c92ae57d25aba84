"""The doctor's work on the nodes of a Ray cluster."""
