"""Volumes in a VM: filling its spare drives, mounting them, and capturing them as layers."""
