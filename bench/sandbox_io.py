"""A command's round trip and large transfers, beside the same calls straight to the agent."""

import os
from collections.abc import AsyncIterator
from pathlib import Path

from bench.bare import BareVmm, run_true
from bench.processes import reset_peak, status_mib
from bench.samples import Samples
from bench.stack import Stack
from sandlot import Sandbox
from sandlot_shared.domain.sizes import Size
from sandlot_shared.protocol import calls
from sandlot_worker.microvm.machine import Machine

_TRANSFER_MIB = 256
_UPLOADS = 3
_DOWNLOADS = 9
_CHUNK_BYTES = 256 * 1024
_SERVICES = ("api", "worker")


def measure(samples: Samples, bare: BareVmm, stack: Stack, rounds: int) -> None:
    source = stack.data_dir.with_name("transfer")
    source.write_bytes(os.urandom(2**20) * _TRANSFER_MIB)
    with Sandbox.create(client=stack.client) as box, bare.machine(Size()) as machine:
        stack.wait_for_pool()
        for _ in range(3 * rounds):
            with samples.timing("command") as lap:
                box.run(["true"], check=True)
                lap()
            with samples.timing("command, agent") as lap:
                bare.run(run_true(machine))
                lap()
        pids = [stack.pid(name) for name in _SERVICES]
        for pid in pids:
            reset_peak(pid)
        before = [status_mib(pid, "VmHWM") for pid in pids]
        for _ in range(_UPLOADS):
            with samples.timing("upload") as lap:
                box.files.upload(source, "large")
                lap()
            with samples.timing("upload, agent") as lap:
                bare.run(_upload(machine, source))
                lap()
        for _ in range(_DOWNLOADS):
            with samples.timing("download") as lap:
                box.files.download("large", os.devnull)
                lap()
            with samples.timing("download, agent") as lap:
                bare.run(_download(machine))
                lap()
        for name, pid, earlier in zip(_SERVICES, pids, before, strict=True):
            growth_mib = status_mib(pid, "VmHWM") - earlier
            samples.judge(f"the {name}'s growth in MiB", growth_mib, at_most=32)
    for name in ("command", "upload", "download"):
        samples.compare(name, f"{name}, agent", at_most=1.5)


async def _upload(machine: Machine, source: Path) -> None:
    async def chunks() -> AsyncIterator[bytes]:
        with source.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk

    *_, end = [answer async for answer in machine.agent.call(calls.WriteFile(b"large"), chunks())]
    assert isinstance(end, calls.FileEnd) and end.size_bytes == _TRANSFER_MIB * 2**20, end


async def _download(machine: Machine) -> None:
    size_bytes = 0
    async for answer in machine.agent.call(calls.ReadFile(b"large")):
        size_bytes += len(answer.data) if isinstance(answer, calls.Chunk) else 0
    assert size_bytes == _TRANSFER_MIB * 2**20, size_bytes
