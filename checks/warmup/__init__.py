"""What a warm-up showed."""
