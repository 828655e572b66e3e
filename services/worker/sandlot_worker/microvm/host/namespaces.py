"""Moves the calling thread between namespaces. Python has these calls only from 3.12."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

Kind = Literal["net", "pid"]

_FLAGS: dict[Kind, int] = {"net": 0x40000000, "pid": 0x20000000}
_libc = ctypes.CDLL(None, use_errno=True)


@contextmanager
def inside(kind: Kind, namespace_fd: int | None = None) -> Iterator[None]:
    """Run the block in the given namespace, or in a new one. Never await in it.

    A pid namespace applies to the children that the block starts.
    """
    flag = _FLAGS[kind]
    home = os.open(f"/proc/thread-self/ns/{kind}", os.O_RDONLY)
    try:
        _check(_libc.unshare(flag) if namespace_fd is None else _libc.setns(namespace_fd, flag))
        try:
            yield
        finally:
            _check(_libc.setns(home, flag))
    finally:
        os.close(home)


def _check(result: int) -> None:
    if result != 0:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot change namespace: {os.strerror(code)}")
