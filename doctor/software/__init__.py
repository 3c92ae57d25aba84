"""Reads the software that will serve: an installed environment, an image, or a published release."""
