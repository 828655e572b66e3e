"""The scheduler's dealings with workers: heartbeats, failover and drains."""
