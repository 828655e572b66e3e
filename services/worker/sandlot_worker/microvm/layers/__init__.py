"""Saved VM state on the worker's disk: base snapshots, and the layers that captures make."""
