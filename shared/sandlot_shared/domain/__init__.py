"""The rules: each resource's decider, placement and egress policy. Nothing here does I/O."""
