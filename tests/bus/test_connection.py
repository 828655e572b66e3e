"""What one connection carries, and what a service does without one."""

import asyncio
import shutil
import subprocess
import sys
from contextlib import contextmanager

import msgspec
import nats.errors
import pytest

from sandlot_cli.stack.host.ports import free_port
from sandlot_cli.stack.host.processes import SYSTEM_PATH
from sandlot_shared.bus import sizes
from sandlot_shared.bus.connection import Bus, respond
from sandlot_shared.bus.subjects import snapshotter_name
from sandlot_shared.domain.id_kinds import Kind
from sandlot_shared.protocol.transfers import Collect, SnapshotterOrder
from sandlot_shared.runtime.ids import new_id
from sandlot_shared.runtime.settings import ServiceSettings, SettingsError
from tests.store.test_relay import running


def text_of(size_bytes):
    return "x" * (size_bytes - len('""'))


async def test_a_message_too_large_only_with_its_header_leaves_the_connection_open(bus):
    subject = bus.subjects.event("large")
    repeated = await bus.client.subscribe(bus.subjects.stored_event("large"))
    with pytest.raises(sizes.MessageTooLarge):
        await bus.store(subject, text_of(1_048_552), "sbaaaaaaaaaaaaaaaalocal-1")
    assert await bus.store(subject, text_of(sizes.MAX_MESSAGE_BYTES), "sbaaaaaaaaaaaaaaaalocal-2")
    assert len((await repeated.next_msg(timeout=60)).data) == sizes.MAX_MESSAGE_BYTES


@pytest.mark.parametrize("over_bytes", [-sizes.MAX_MESSAGE_BYTES + 1, 0, 1, 3 * 2**20])
async def test_an_answer_of_any_size_arrives_whole(bus, over_bytes):
    answer = (bytes(range(1, 252)) * 20_000)[: sizes.MAX_MESSAGE_BYTES + over_bytes]

    async def on_question(question):
        await respond(question, answer)

    await bus.client.subscribe(bus.subjects.secrets("w"), cb=on_question)
    assert await bus.ask(bus.subjects.secrets("w"), b"?", 60) == answer


async def test_a_question_that_nobody_hears_or_answers_fails(bus):
    with pytest.raises(nats.errors.NoRespondersError):
        await bus.ask(bus.subjects.secrets("w"), b"?", 60)
    await bus.client.subscribe(bus.subjects.secrets("w"))
    with pytest.raises(nats.errors.TimeoutError):
        await bus.ask(bus.subjects.secrets("w"), b"?", 0.05)


async def test_an_order_to_collect_a_large_family_arrives_whole(bus):
    live = [new_id(Kind.LAYER, "local") for _ in range(30_000)]
    order = Collect(tenant_id="t", family="f", live=live, stored=live, dead=["d"], database_id="")
    assert len(msgspec.json.encode(order)) > sizes.SERVER_PAYLOAD_BYTES
    taken = asyncio.Queue()

    async def handle(_, order):
        await taken.put(order)

    await bus.store_in_parts(bus.subjects.transfers("w"), order)
    stream = bus.subjects.transfer_stream
    async with running(bus.consume(stream, snapshotter_name("w"), SnapshotterOrder, handle)):
        assert await asyncio.wait_for(taken.get(), 60) == order


def test_parts_join_in_any_order_and_never_with_those_of_another_message():
    one, other = (sizes.split(letter * 3 * 2**20) for letter in (b"a", b"b"))
    assembler = sizes.Assembler()
    assert not any(map(assembler.add, [*one[1:], one[1], *other[:0:-1]]))
    assert assembler.add(other[0]) == b"b" * 3 * 2**20
    assert assembler.add(one[0]) == b"a" * 3 * 2**20


@contextmanager
def own_server(folder, configuration=""):
    port = free_port()
    (folder / "nats.conf").write_text(f'listen: "127.0.0.1:{port}"\n{configuration}')
    argv = [shutil.which("nats-server", path=SYSTEM_PATH), "--config", folder / "nats.conf"]
    with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as server:
        try:
            yield f"nats://127.0.0.1:{port}"
        finally:
            server.kill()


async def test_a_server_that_carries_less_than_the_default_is_refused(tmp_path):
    refusal = pytest.raises(SettingsError, match="max_payload is 524288 bytes")
    with own_server(tmp_path, "max_payload: 512KB") as url, refusal:
        await Bus(ServiceSettings(nats_url=url), "any").connect()


SERVICE = """
import asyncio, sys
from sandlot_shared.bus import connection
from sandlot_shared.runtime.service import run_service
from sandlot_shared.runtime.settings import ServiceSettings

async def refuse(*_, **__):
    raise PermissionError

async def serve(settings):
    connection._WATCH_EVERY_S = 0.05
    await (bus := connection.Bus(settings, "any")).connect()
    try:
        if sys.argv[1] == "closed":
            await bus.client.publish("any", bytes(1_048_552), headers={"Nats-Msg-Id": "x" * 25})
        else:
            bus.client._process_connect_init = refuse  # As if it could not read its credentials.
            await bus.client.force_reconnect()
        await asyncio.Event().wait()
    finally:
        await bus.close()
        print("cleaned up")

run_service("any", ServiceSettings, serve)
"""


@pytest.mark.parametrize("how", ["closed", "stuck"])
def test_a_service_that_loses_its_bus_for_good_cleans_up_and_exits(tmp_path, how):
    with own_server(tmp_path) as url:
        argv, environ = [sys.executable, "-c", SERVICE, how], {"SANDLOT_NATS_URL": url}
        ended = subprocess.run(argv, env=environ, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout) == (1, "cleaned up\n"), ended.stderr
    assert "sandlot any: the connection to NATS is lost for good" in ended.stderr


async def test_a_server_that_is_away_for_long_is_waited_for(tmp_path, monkeypatch):
    aborts = []
    monkeypatch.setattr("sandlot_shared.bus.connection.abort_service", aborts.append)
    monkeypatch.setattr("sandlot_shared.bus.connection._WATCH_EVERY_S", 0.05)
    with own_server(tmp_path) as url:
        await (bus := Bus(ServiceSettings(nats_url=url), "any")).connect()
    for _ in range(60):
        await asyncio.sleep(0.05)
    assert (bus.client.is_reconnecting, aborts) == (True, [])
    await bus.close()
