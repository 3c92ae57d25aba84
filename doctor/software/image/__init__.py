"""Reads a container image from a registry or a file into a folder, with no container engine, and runs none of it."""
