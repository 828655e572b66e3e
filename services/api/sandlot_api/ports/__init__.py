"""Serves a sandbox's ports over HTTP and WebSocket, each on an origin of its own."""
