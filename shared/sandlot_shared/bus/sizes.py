"""How large a message may be, and how a larger one travels in parts."""

import os
import struct

import nats.errors

# NATS's default `max_payload`. It counts headers, and the server disconnects whoever exceeds it.
SERVER_PAYLOAD_BYTES = 1024 * 1024
# The rest is for headers: ours, and those that JetStream adds when it republishes.
MAX_MESSAGE_BYTES = SERVER_PAYLOAD_BYTES - 4096
# A larger event is published without its data. A service that needs it reads the store.
MAX_EVENT_BYTES = 64 * 1024

# Neither JSON nor a sealed value begins with NUL.
_MARK = b"\0part"
_PART_HEADER = struct.Struct(f">{len(_MARK)}s8sBB")
_PART_BYTES = MAX_MESSAGE_BYTES - _PART_HEADER.size
_MAX_PARTS = 64
_MAX_UNFINISHED = 4


class MessageTooLarge(nats.errors.Error):
    def __init__(self, size_bytes: int, limit_bytes: int = MAX_MESSAGE_BYTES) -> None:
        super().__init__(f"{size_bytes} bytes, and the bus carries at most {limit_bytes}")


def checked(payload: bytes) -> bytes:
    """The client library's own check leaves out the headers."""
    if len(payload) > MAX_MESSAGE_BYTES:
        raise MessageTooLarge(len(payload))
    return payload


def split(payload: bytes) -> list[bytes]:
    """A payload that fits is unchanged. Parts must reach one process, so use no queue group."""
    if len(payload) <= MAX_MESSAGE_BYTES:
        return [payload]
    starts, message_id = range(0, len(payload), _PART_BYTES), os.urandom(8)
    if len(starts) > _MAX_PARTS:
        raise MessageTooLarge(len(payload), _MAX_PARTS * _PART_BYTES)
    return [
        _PART_HEADER.pack(_MARK, message_id, number, len(starts)) + payload[at : at + _PART_BYTES]
        for number, at in enumerate(starts)
    ]


class Assembler:
    """Joins what `split` has made, in any order. If a part is lost, so is its message."""

    def __init__(self) -> None:
        self._unfinished: dict[bytes, dict[int, bytes]] = {}

    def add(self, data: bytes) -> bytes | None:
        """The whole payload, once it is there."""
        if not data.startswith(_MARK) or len(data) < _PART_HEADER.size:
            return data
        _, message_id, number, count = _PART_HEADER.unpack_from(data)
        parts = self._unfinished.pop(message_id, {}) | {number: data[_PART_HEADER.size :]}
        if len(parts) >= count:
            return b"".join(parts[each] for each in sorted(parts))
        self._unfinished[message_id] = parts
        if len(self._unfinished) > _MAX_UNFINISHED:
            del self._unfinished[next(iter(self._unfinished))]
        return None
