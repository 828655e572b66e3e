"""The blocking classes. Each method runs its asyncio version over a transport that blocks."""
