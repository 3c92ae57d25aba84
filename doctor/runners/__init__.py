"""Runs things in child processes: dry runs, kernels, models and servers. A death becomes a fact."""
