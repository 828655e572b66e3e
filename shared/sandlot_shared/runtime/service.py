"""Starts and stops a service's process: settings, telemetry and signals."""

import asyncio
import faulthandler
import signal
import socket
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

import structlog
import uvloop

from sandlot_shared.runtime import telemetry
from sandlot_shared.runtime.settings import ServiceSettings, SettingsError, load, split_address

S = TypeVar("S", bound=ServiceSettings)

_CANCEL_ALL_AFTER_S = 10

_abort = ContextVar[Callable[[str], None] | None]("abort", default=None)


def run_service(name: str, kind: type[S], serve: Callable[[S], Coroutine[Any, Any, None]]) -> None:
    """Run `serve` until SIGTERM or SIGINT cancels it. A wrong setting exits with one line."""
    faulthandler.enable()
    try:
        settings = load(kind)
        telemetry.configure(name, settings)
        if abort_reason := uvloop.run(_until_stopped(serve(settings))):
            sys.exit(f"sandlot {name}: {abort_reason}")
    except* SettingsError as errors:
        sys.exit(f"sandlot {name}: {errors.exceptions[0]}")
    structlog.get_logger().info("stopped", service=name)


def abort_service(why: str) -> None:
    """Stops the service with a failure, so that its supervisor restarts it."""
    structlog.get_logger().error("cannot go on", why=why)
    if abort := _abort.get():
        abort(why)


def listen_on(address: str, variable: str) -> socket.socket:
    host, port = split_address(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise SettingsError(f"{variable}: cannot listen on {address}: {error}") from None


async def _until_stopped(work: Coroutine[Any, Any, None]) -> str | None:
    """Runs `work` until it ends or is stopped. Returns the reason if the service was aborted."""
    abort_reason: str | None = None

    def abort(why: str) -> None:
        nonlocal abort_reason
        if not task.cancelling():
            abort_reason = why
            stop()

    def stop() -> None:
        task.cancel()
        loop.call_later(_CANCEL_ALL_AFTER_S, cancel_all)

    def cancel_all() -> None:
        """Cancels all tasks, because Python 3.11's `wait_for` can swallow a cancellation."""
        for each in asyncio.all_tasks():
            each.cancel()

    _abort.set(abort)
    task, loop = asyncio.create_task(work), asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop)
    with suppress(asyncio.CancelledError):
        await task
    return abort_reason
