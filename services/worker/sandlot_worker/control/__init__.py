"""The worker's dealings with the scheduler and with its host's service manager."""
