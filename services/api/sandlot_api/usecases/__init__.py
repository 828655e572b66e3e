"""What the native routes and E2B's routes do alike."""
