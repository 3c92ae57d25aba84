"""A reader of shell scripts that follows them as bash would, and runs nothing."""
