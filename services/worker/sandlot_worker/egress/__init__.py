"""The worker's side of egress: it keeps the gateway running, and tells it what to enforce."""
