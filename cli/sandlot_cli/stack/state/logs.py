"""Keeps logs bounded, and quotes them in errors."""

import os
from pathlib import Path
from typing import TextIO

import structlog

LIMIT_BYTES = 16 * 2**20
_TAIL_BYTES = 8192


def rotate(path: Path, limit_bytes: int = LIMIT_BYTES) -> None:
    """Moves the newest `limit_bytes` of an overgrown log into NAME.1.

    Services write to the file directly, not through a pipe, so that they outlive a killed
    supervisor. The file is therefore truncated in place, and a line that is written between the
    copy and the truncation is lost.
    """
    if path.stat().st_size <= limit_bytes:
        return
    with path.open("r+b") as log:
        log.seek(-limit_bytes, os.SEEK_END)
        newest = log.read()
        log.truncate(0)
    path.with_name(f"{path.name}.1").write_bytes(newest)


def tail(path: Path, lines: int = 10) -> str:
    try:
        with path.open("rb") as log:
            log.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            return "\n".join(log.read().decode(errors="replace").splitlines()[-lines:])
    except FileNotFoundError:
        return ""


def write_to(file: TextIO) -> None:
    """Sends this process's own log to the file, as JSON lines."""
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ],
        logger_factory=structlog.WriteLoggerFactory(file),
    )
