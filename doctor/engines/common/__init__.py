"""What several engines decide, refuse or count alike."""
