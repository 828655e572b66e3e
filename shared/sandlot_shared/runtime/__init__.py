"""What every process needs around its own work: settings, telemetry, retries, ids and keys."""
