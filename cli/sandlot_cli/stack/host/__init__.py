"""The machine that the stack runs on: its packages, users, ports, files and processes."""
