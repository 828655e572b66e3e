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
    task = asyncio.create_task(work)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with suppress(asyncio.CancelledError):
        await task
