"""The operators' API, under /v1/admin. It acts on this region alone, and is never forwarded."""
