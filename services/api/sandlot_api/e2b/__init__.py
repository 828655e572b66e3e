"""E2B's API, translated into native operations and calls."""
