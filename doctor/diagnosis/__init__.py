"""From the messages of a failure to its cause."""
