"""Gets events to their subscribers."""
