"""The launcher of the one-machine stack."""
