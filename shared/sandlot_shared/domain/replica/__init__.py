"""A replica's stream: this region's copy of a sandbox that another region owns."""
