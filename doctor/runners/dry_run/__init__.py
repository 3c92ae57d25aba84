"""The doctor's side of a dry run. The child's is kernels_probe/dry_run.py."""
