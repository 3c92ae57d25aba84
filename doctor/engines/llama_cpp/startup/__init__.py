"""llama.cpp's dry run: the installed server loads copies that have no values, and is sent its first request."""
