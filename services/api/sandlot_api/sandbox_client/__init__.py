"""Calls into a sandbox: commands, files and ports. They go straight to its worker."""

from sandlot_api.sandbox_client.client import (
    VmStopped,
    call,
    collect,
    collect_one,
    file_chunks,
    send,
    upload,
)
from sandlot_api.sandbox_client.connection import Answers

__all__ = [
    "Answers",
    "VmStopped",
    "call",
    "collect",
    "collect_one",
    "file_chunks",
    "send",
    "upload",
]
