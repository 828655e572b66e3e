"""Tells the host what a capture may leave out: free blocks, and where to look up free pages.

Both answers can be old by the time that the VM is paused. The worker's `layers/trimming.py` says
why they are safe to use.
"""

import fcntl
import heapq
import os
import struct
import time
from collections.abc import Iterator

from sandlot_guest import page_descriptors, protocol
from sandlot_guest.connection import DONE_FRAME, Connection
from sandlot_guest.disks import Volumes

_FS_IOC_GETFSMAP = 0xC0C0583B
# Flags in and out, the room for records, and their number.
_HEAD = struct.Struct("=IIII48x")
# Device, flags, address, owner, offset and length. A request has two of these as its bounds.
_RECORD = struct.Struct("=IIQQQQ24x")
_RECORDS_AT = _HEAD.size + 2 * _RECORD.size
_RECORDS_PER_CALL = 1024
_SPECIAL_OWNER, _OWNER_FREE = 0x10, 1
_ALL_32, _ALL_64 = 2**32 - 1, 2**64 - 1
# The agent serves nothing else during the search, so it stops with what it has by then.
_SEARCH_S = 2


class Unused:
    def __init__(self, volumes: Volumes) -> None:
        self._volumes = volumes
        self._root = os.open("/", os.O_RDONLY)
        self._page_descriptors = page_descriptors.locate()

    def find(self, connection: Connection, fields: list[bytes]) -> None:
        bounds = list(map(int, fields[0].split()))
        root = self._volumes.roots[int(fields[1])] if fields[1] else self._root
        free = heapq.nlargest(
            protocol.MAX_FREE_RANGES, self._free_blocks(root, bounds), key=lambda each: each[1]
        )
        ranges = b"".join(protocol.NUMBER_PAIR.pack(*each) for each in free)
        answer = protocol.frame(protocol.UNUSED, self._page_descriptors + ranges)
        connection.send(DONE_FRAME + answer)

    def _free_blocks(self, root: int, bounds: list[int]) -> Iterator[tuple[int, int]]:
        """ext4 lists a deleted file's blocks only once its journal has committed the deletion."""
        device, deadline = os.fstat(root).st_dev, time.monotonic() + _SEARCH_S
        buffer = bytearray(_RECORDS_AT + _RECORDS_PER_CALL * _RECORD.size)
        for start, end in zip(bounds[::2], bounds[1::2], strict=True):
            low = _RECORD.pack(device, 0, start, 0, 0, 0)
            high = _RECORD.pack(device, _ALL_32, end - 1, _ALL_64, _ALL_64, 0)
            count = _RECORDS_PER_CALL
            while count == _RECORDS_PER_CALL and time.monotonic() < deadline:
                buffer[:_RECORDS_AT] = _HEAD.pack(0, 0, _RECORDS_PER_CALL, 0) + low + high
                fcntl.ioctl(root, _FS_IOC_GETFSMAP, buffer)
                count = _HEAD.unpack_from(buffer)[3]
                records = bytes(buffer[_RECORDS_AT : _RECORDS_AT + count * _RECORD.size])
                for _, flags, address, owner, _, length in _RECORD.iter_unpack(records):
                    if flags & _SPECIAL_OWNER and owner == _OWNER_FREE:
                        yield address, length
                low = records[-_RECORD.size :]
