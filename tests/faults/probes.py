"""Looks at a stack from the side, not through its API."""

import asyncio
import json
from contextlib import contextmanager

import asyncpg
import nats

from sandlot_guest.protocol import AGENT_PORT, GUEST_ADDRESS
from sandlot_shared.bus.subjects import SCHEDULER, Subjects
from sandlot_worker.microvm.host.network import Network

SLOTS = 4


def guest_answers(vmm_pid, within_s):
    """Whether the guest's kernel completes a handshake, which it cannot while it is paused."""
    network = Network.of_process(vmm_pid)
    try:
        with network.new_socket() as probe:
            probe.settimeout(within_s)
            return probe.connect_ex((GUEST_ADDRESS, AGENT_PORT)) == 0
    finally:
        network.close()


def slots_used(stack):
    (worker,) = json.loads(stack.cli("admin", "workers", "--json").stdout)
    return worker["slots_used"]


@contextmanager
def connected(stack):
    """Gives `run`, which waits for a coroutine, with the database, NATS and the subjects."""
    settings = stack.settings
    subjects = Subjects(settings.region)
    loop = asyncio.new_event_loop()
    run = loop.run_until_complete
    database = run(asyncpg.connect(settings.database_url))
    bus = run(
        nats.connect(
            settings.nats_url,
            user_credentials=settings.nats_credentials_file,
            inbox_prefix=subjects.inbox(SCHEDULER),
        )
    )
    try:
        yield run, database, bus, subjects
    finally:
        run(bus.close())
        run(database.close())
        loop.close()
