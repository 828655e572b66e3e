"""Warm pools: clones that are started ahead of time, so that a create only has to claim one."""
