"""Sessions: shells and Python kernels that keep their state from one command to the next."""
