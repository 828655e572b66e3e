"""The blocking classes: each method runs its asyncio twin over a transport that blocks."""
