"""Decodes and validates the agent's answer on what a capture may leave out. No I/O."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass

from sandlot_guest import protocol
from sandlot_shared.protocol.layers import Range
from sandlot_worker.agent import answers


@dataclass(frozen=True)
class PageDescriptors:
    """Where in its physical memory a guest's kernel keeps the state of each page."""

    # The offsets of three fields in a descriptor.
    type_at: int
    order_at: int
    references_at: int
    # The type of the first page of a free block.
    free_type: int
    memory_end: int
    # The address of each section's descriptors, by the section's address.
    sections: Mapping[int, int]


@dataclass(frozen=True)
class Unused:
    page_descriptors: PageDescriptors
    # Of the root disk, in any order.
    free_blocks: list[Range]


def decode(kind: int, payload: bytes) -> Unused:
    if kind != protocol.UNUSED:
        raise answers.unexpected(answers.decode(kind, payload))
    try:
        *offsets, free_type, memory_end, count = protocol.UNUSED_HEAD.unpack_from(payload)
        pairs = list(protocol.NUMBER_PAIR.iter_unpack(payload[protocol.UNUSED_HEAD.size :]))
    except struct.error:
        raise answers.protocol_error("a malformed list of what is unused") from None
    if any(at % 4 or at >= protocol.DESCRIPTOR_BYTES for at in offsets):
        raise answers.protocol_error("an impossible layout of its pages")
    type_at, order_at, references_at = offsets
    descriptors = PageDescriptors(
        type_at, order_at, references_at, free_type, memory_end, dict(pairs[:count])
    )
    return Unused(descriptors, pairs[count:])
