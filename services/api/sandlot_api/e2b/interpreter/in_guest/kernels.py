"""One context's IPython kernel, and its messages as the lines that E2B's clients read."""

import asyncio
import queue
import re
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpec

Line = dict[str, Any]

_LAUNCHER = Path(__file__).with_name("launcher.py")
_STARTUP = Path(__file__).with_name("startup.py")
_START_TIMEOUT_S = 600
_LOOK_EVERY_S = 0.25
# How long code may ignore an interrupt before its kernel is replaced.
_INTERRUPT_PATIENCE_S = 30
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "application/vnd.table+json": "data",
}


class _Manager(AsyncKernelManager):
    """Has a fixed spec, because looking one up would import all of IPython into this process."""

    # Without -P, this folder's modules would hide the user's own of the same names.
    kernel_spec = KernelSpec(argv=[sys.executable, "-P", str(_LAUNCHER), "-f", "{connection_file}"])


class Context:
    def __init__(self, context_id: str, cwd: str) -> None:
        self.id, self.cwd = context_id, cwd
        self._kernel: AsyncKernelManager | None = None
        self._turn = asyncio.Lock()

    async def execute(
        self,
        code: str,
        variables: dict[str, Any],
        send: Callable[[Line], Awaitable[None]],
        is_abandoned: Callable[[], bool],
        counts: bool = True,
    ) -> None:
        async with self._turn:
            if is_abandoned():
                return
            kernel = await self._running_kernel()
            content = {"code": code, "silent": False, "store_history": counts}
            content |= {"allow_stdin": False, "stop_on_error": False}
            request = self._client.session.msg("execute_request", content, metadata=variables)
            self._client.shell_channel.send(request)
            if not await self._follow(kernel, request["msg_id"], send, is_abandoned):
                why = "the kernel has ended, and the context's state with it"
                await send({"type": "error", "name": "KernelDied", "value": why, "traceback": ""})

    async def restart(self) -> None:
        await self.stop()
        async with self._turn:
            await self._running_kernel()

    async def stop(self) -> None:
        """Does not take the lock, so that it can also stop code that never ends."""
        if kernel := self._kernel:
            self._kernel = None
            await kernel.shutdown_kernel(now=True)

    async def _running_kernel(self) -> AsyncKernelManager:
        if self._kernel and await self._kernel.is_alive():
            return self._kernel
        await self.stop()
        if old := getattr(self, "_client", None):
            old.stop_channels()
        kernel = _Manager()
        options = [f"--IPKernelApp.exec_files={_STARTUP}", "--HistoryManager.enabled=False"]
        await kernel.start_kernel(cwd=self.cwd, extra_arguments=options)
        self._client = kernel.client()
        self._client.start_channels(hb=False, stdin=False, control=False)
        await self._client.wait_for_ready(_START_TIMEOUT_S)
        self._kernel = kernel
        return kernel

    async def _follow(
        self,
        kernel: AsyncKernelManager,
        request_id: str,
        send: Callable[[Line], Awaitable[None]],
        is_abandoned: Callable[[], bool],
    ) -> bool:
        """Relays the cell's output. Returns whether the kernel survived to the cell's end."""
        has_begun, interrupted_at = False, None
        while True:
            if interrupted_at is None and has_begun and is_abandoned():
                interrupted_at = time.monotonic()
                await kernel.interrupt_kernel()
            elif interrupted_at and time.monotonic() > interrupted_at + _INTERRUPT_PATIENCE_S:
                await self.stop()
                return False
            try:
                message = await self._client.get_iopub_msg(timeout=_LOOK_EVERY_S)
            except queue.Empty:
                if not await kernel.is_alive():
                    return False
                continue
            if message["parent_header"].get("msg_id") != request_id:
                continue
            if message["content"].get("execution_state") == "idle":
                # Replies say nothing new, but would pile up.
                while await self._client.shell_channel.msg_ready():
                    await self._client.get_shell_msg()
                return True
            has_begun |= message["msg_type"] == "execute_input"
            if line := _line(message["msg_type"], message["content"]):
                await send(line)


def _line(kind: str, content: dict[str, Any]) -> Line | None:
    if kind == "stream":
        return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
    if kind == "execute_input":
        return {"type": "number_of_executions", "execution_count": content["execution_count"]}
    if kind == "error":
        trace = _COLOURS.sub("", "\n".join(content["traceback"]))
        name, value = content["ename"], content["evalue"]
        return {"type": "error", "name": name, "value": value, "traceback": trace}
    if kind not in ("execute_result", "display_data"):
        return None
    data = content["data"]
    line = {field: data[mime] for mime, field in _FIELDS.items() if mime in data}
    if extra := {mime: value for mime, value in data.items() if mime not in _FIELDS}:
        line["extra"] = extra
    if quoted := re.fullmatch(r"""(['"])(.*)\1""", line.get("text", ""), re.DOTALL):
        line["text"] = quoted[2]
    return line | {"type": "result", "is_main_result": kind == "execute_result"}
