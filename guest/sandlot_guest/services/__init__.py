"""Commands and file calls in the container of a Compose service."""
