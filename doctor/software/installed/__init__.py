"""Reads an interpreter's packages and binaries, without importing them."""
