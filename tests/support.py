"""Small helpers that need no fixture."""

import asyncio
import json
import os
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

# How long a test waits for something that must happen. The KVM lab, which is far slower, raises it.
PATIENCE_S = int(os.environ.get("SANDLOT_TEST_PATIENCE_S", "120"))
# httpx options for plain HTTP, without a proxy. They save the 30 ms of loading root certificates.
DIRECT = {"trust_env": False, "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}
# Variables that make servers written in Go use less CPU.
FRUGAL_GO = {"GOMAXPROCS": "1", "GOGC": "400"}


def count(ci, soak):
    """The number of rounds: `ci` in `make test`, and `soak` in `make soak`."""
    return soak if os.environ.get("SANDLOT_TEST_SOAK") else ci


def soak_only(*values):
    """A case of a parametrized test that `make test` leaves out."""
    return pytest.param(*values, marks=pytest.mark.soak_only)


def run_in_thread(coroutine):
    """Runs a coroutine to its end from blocking code, even if this thread has an event loop."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()


def files_under(folder):
    """Sizes by path. Unlike `rglob`, it does not fail if a stack removes a folder meanwhile."""
    found = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):
                found[path] = path.lstat().st_size
    return found


def vmm_pids(stack):
    """The VMM processes of each sandbox, read from the worker's folder."""
    found = {}
    for machine in stack.data_dir.glob("worker/machines/*"):
        with suppress(FileNotFoundError):
            sandbox_id = str((machine / "sandbox").readlink())
            pid = json.loads((machine / "process.json").read_text())["pid"]
            found.setdefault(sandbox_id, []).append(pid)
    return found
