"""The egress gateway: an unprivileged process through which all guests' traffic passes.

The worker starts it, and sends it each sandbox's policy and listening sockets. `listeners` accepts
a guest's traffic and `dns` answers its queries. For a TCP connection, `sniff` finds the protocol,
`routing` decides, and `connection` tunnels it or relays it through `http` or `http2`. Both pass
each request through `checks`.
"""
