"""What the services have in common: events, lifecycle rules, the store and the bus."""
