"""The agent inside the VM. Standard library only."""
