"""The VMs of one host: starting, saving and watching them, and finding them after a restart."""
