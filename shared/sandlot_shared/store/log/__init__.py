"""The event log: appending to it, reading it, and migrating it."""
