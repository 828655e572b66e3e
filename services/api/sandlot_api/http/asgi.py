"""Helpers for the plain ASGI middleware that runs before the routes."""

from typing import Any

import msgspec

# A status, a media type, and the content to send as JSON.
ErrorResponse = tuple[int, str, object]


def target_of(scope: Any) -> bytes:
    query: bytes = scope["query_string"]
    return bytes(scope["raw_path"]) + (b"?" + query if query else b"")


async def respond(
    scope: Any, send: Any, status: int, headers: list[tuple[bytes, bytes]], body: bytes
) -> None:
    """Sends a complete response. A WebSocket gets it in place of its handshake."""
    headers = [*headers, (b"content-length", b"%d" % len(body))]
    kind = "http.response" if scope["type"] == "http" else "websocket.http.response"
    await send({"type": f"{kind}.start", "status": status, "headers": headers})
    await send({"type": f"{kind}.body", "body": body})


async def refuse(scope: Any, send: Any, response: ErrorResponse) -> None:
    status, media_type, content = response
    headers = [(b"content-type", media_type.encode())]
    await respond(scope, send, status, headers, msgspec.json.encode(content))
