"""The scheduler: relays events, places sandboxes and records what workers report."""
