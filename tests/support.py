"""Small helpers that need no fixture."""

import asyncio
import json
import os
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

# For plain HTTP. Left to itself, each client of httpx takes 30 ms to load root certificates.
DIRECT = {"trust_env": False, "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}
# For servers written in Go. They then take less CPU, which the tests are short of.
FRUGAL_GO = {"GOMAXPROCS": "1", "GOGC": "400"}


def count(ci, soak):
    return soak if os.environ.get("SANDLOT_TEST_SOAK") else ci


def soak_only(*values):
    """A case of a parametrized test that `make test` leaves out."""
    return pytest.param(*values, marks=pytest.mark.soak_only)


def run_in_thread(coroutine):
    """So that async tests can call plain helpers that wait for one."""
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
    """Of each sandbox's VMM, as the worker's folder has them."""
    found = {}
    for machine in stack.data_dir.glob("worker/machines/*"):
        with suppress(FileNotFoundError):
            sandbox_id = str((machine / "sandbox").readlink())
            pid = json.loads((machine / "process.json").read_text())["pid"]
            found.setdefault(sandbox_id, []).append(pid)
    return found
