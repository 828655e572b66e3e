"""What the parts tell each other: HTTP bodies, orders, reports, and calls to a worker."""
