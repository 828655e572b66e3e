"""File requests, each handled with the permissions of the user that it names."""
