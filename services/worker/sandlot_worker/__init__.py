"""The worker: runs the microVMs of one host."""
