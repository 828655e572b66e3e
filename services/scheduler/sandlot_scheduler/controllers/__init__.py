"""One controller for each resource, and the sweeps that call them."""
