"""`sandlot backup` and `sandlot restore`."""
