"""The tables that derive from events. They commit with their events, and can be rebuilt."""
