"""Lets a QEMU whose memory is a sealed file give back the pages that its guest reports as free.

To discard a page, QEMU first punches a hole in the memory's file, and drops its own copy only if
that succeeds. The file that clones share is sealed, so the punch fails and the copy would stay. A
seccomp filter therefore skips the punch and reports success. The page then shows the file's bytes
again, which does no harm to a page that is free.

A filter sees only numbers, and must never skip a punch in a disk. So the memory is QEMU's standard
input, and the filter skips three calls, each with the result 0:

- a punch in descriptor 0;
- the closing of descriptor 0, so that no other file can ever get that number;
- an open with the flags O_RDWR alone, as QEMU opens its memory, which so gets descriptor 0.

Disks and devices are opened with O_CLOEXEC. /dev/null is not, but QEMU only asks it about locks. A
QEMU that opened its memory in another way would get another descriptor, and keep its pages.
"""

import os
import struct

from sandlot_worker.microvm.architectures import host_architecture

# The operation, how many instructions to skip if a test holds and if it fails, and the operand.
_INSTRUCTION = struct.Struct("=HBBI")
_LOAD, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_CALL_NUMBER, _FIRST_ARGUMENT, _THIRD_ARGUMENT = 0, 16, 32
_ANSWER_ZERO, _ALLOW = 0x0005_0000, 0x7FFF_0000


def seccomp_filter() -> bytes:
    host = host_architecture()
    program = [
        *_answer_zero_to(host.openat, _THIRD_ARGUMENT, os.O_RDWR),
        *_answer_zero_to(host.fallocate, _FIRST_ARGUMENT, 0),
        *_answer_zero_to(host.close, _FIRST_ARGUMENT, 0),
        (_RETURN, 0, 0, _ALLOW),
    ]
    return b"".join(_INSTRUCTION.pack(*each) for each in program)


def _answer_zero_to(call: int, argument: int, value: int) -> list[tuple[int, int, int, int]]:
    return [
        (_LOAD, 0, 0, _CALL_NUMBER),
        (_IF_EQUAL, 0, 3, call),
        (_LOAD, 0, 0, argument),
        (_IF_EQUAL, 0, 1, value),
        (_RETURN, 0, 0, _ANSWER_ZERO),
    ]
