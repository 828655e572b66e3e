"""Requests, retries and streams, written once for the blocking and the asyncio SDK."""
