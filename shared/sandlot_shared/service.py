"""What every service process does around its own work."""

import asyncio
import faulthandler
import signal
import socket
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import structlog
import uvloop

from sandlot_shared import telemetry
from sandlot_shared.settings import ServiceSettings, SettingsError, load, split_address

S = TypeVar("S", bound=ServiceSettings)

_INSIST_AFTER_S = 10


def run_service(name: str, kind: type[S], serve: Callable[[S], Coroutine[Any, Any, None]]) -> None:
    """Run `serve` until SIGTERM or SIGINT cancels it. A wrong setting exits with one line."""
    faulthandler.enable()
    try:
        settings = load(kind)
        telemetry.configure(name, settings)
        uvloop.run(_until_signalled(serve(settings)))
    except* SettingsError as errors:
        sys.exit(f"sandlot {name}: {errors.exceptions[0]}")
    structlog.get_logger().info("stopped", service=name)


def listen_on(address: str, variable: str) -> socket.socket:
    host, port = split_address(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise SettingsError(f"{variable}: cannot listen on {address}: {error}") from None


async def _until_signalled(work: Coroutine[Any, Any, None]) -> None:
    task, loop = asyncio.create_task(work), asyncio.get_running_loop()

    def stop() -> None:
        task.cancel()
        loop.call_later(_INSIST_AFTER_S, insist)

    def insist() -> None:
        """Python 3.11's `wait_for` can swallow a cancellation, and that task would run on."""
        for each in asyncio.all_tasks():
            each.cancel()

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop)
    with suppress(asyncio.CancelledError):
        await task
