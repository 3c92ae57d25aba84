"""Starts work in the target interpreter, and turns its death into facts."""
