"""Launch commands: read as the engine would read them, and written back in its own flags."""
