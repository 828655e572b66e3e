"""E2B's dialect, translated at the edge into the native operations and calls."""
