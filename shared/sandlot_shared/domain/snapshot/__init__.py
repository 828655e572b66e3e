"""A snapshot's stream: it is taken or copied, and later deleted or expires."""
