"""The egress gateway: a process without privileges, through which all guests' traffic passes.

The worker starts it, and hands it each sandbox's policy and listening sockets.
"""
