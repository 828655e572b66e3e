"""What a restore does about an outside NATS, which the original may have used, or still use."""

from contextlib import suppress

import nats.errors
from nats.js.errors import NotFoundError

from sandlot_cli.errors import CliError
from sandlot_shared.bus.connection import REPLY_TIMEOUT_S, Bus


async def check_unused(bus: Bus, take_over: bool) -> None:
    with suppress(nats.errors.NoRespondersError):
        # A scheduler that is subscribed but frozen may thaw, so silence counts as one too.
        with suppress(nats.errors.TimeoutError):
            await bus.client.request(bus.subjects.ping, timeout=REPLY_TIMEOUT_S)
        raise CliError(
            f"a scheduler of the region {bus.subjects.region} is running on SANDLOT_NATS_URL. "
            "Stop that stack for good, or for a drill use another NATS"
        )
    for name in [] if take_over else _streams(bus):
        with suppress(NotFoundError):
            await bus.jetstream.stream_info(name)
            raise CliError(
                f"SANDLOT_NATS_URL has the streams of the region {bus.subjects.region}. For a "
                "drill use another NATS. If that stack is gone for good, give --take-over"
            )


async def delete_streams(bus: Bus) -> None:
    """Their orders and reports are of history that the restore undoes."""
    for name in _streams(bus):
        with suppress(NotFoundError):
            await bus.jetstream.delete_stream(name)


def _streams(bus: Bus) -> list[str]:
    names = bus.subjects
    return [
        *(names.event_stream, names.order_stream, names.report_stream, names.activity_stream),
        *(names.transfer_stream, names.transfer_report_stream),
    ]
