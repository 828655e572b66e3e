"""The snapshotter: moves snapshots between a worker's disk and the object store."""
