"""The asyncio classes. They hold the logic of the whole SDK."""
