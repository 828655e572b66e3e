"""A worker or a tenant is shut out of the bus, while everything else goes on."""

import asyncio
import re
from contextlib import asynccontextmanager, suppress

import msgspec
import nats
import pytest
from nats.aio.client import RawCredentials
from nats.js.errors import NotFoundError

from sandlot_cli.deploy import keyring
from sandlot_cli.deploy.invitation import read_invitation
from sandlot_shared.bus import subjects
from sandlot_shared.bus.heartbeats import encode_heartbeat
from sandlot_shared.protocol.messages import Heartbeat, HeartbeatReply
from sandlot_shared.runtime.settings import variable_name
from sandlot_shared.store.config import revocations
from sandlot_shared.store.state import workers
from tests.bus.conftest import until
from tests.bus.test_admin import operator_of, sandlot_admin
from tests.store.samples import STATUS


@pytest.fixture
def settings(servers, database_url, store, tmp_path):
    seed = servers.account_seed_file
    (tmp_path / "tenants.creds").write_text(
        keyring.tenants_credentials(store.region, seed.read_text())
    )
    return {
        "region": store.region,
        "database_url": database_url,
        "nats_url": servers.nats_url,
        "encryption_key_file": tmp_path / "key",
        "nats_account_seed_file": seed,
        "nats_tenants_credentials_file": tmp_path / "tenants.creds",
        "store_url": "s3://bucket",
    }


def admin(settings, *arguments):
    return sandlot_admin({variable_name(k): str(v) for k, v in settings.items()}, *arguments)


@asynccontextmanager
async def connected(servers, credentials, inbox="_INBOX"):
    async def ignore(_):
        pass

    options = {"inbox_prefix": inbox, "allow_reconnect": False, "error_cb": ignore}
    client = await nats.connect(
        servers.nats_url, user_credentials=RawCredentials(credentials), **options
    )
    try:
        yield client
    finally:
        await client.close()


async def is_refused(servers, credentials):
    try:
        async with connected(servers, credentials):
            return False
    except nats.errors.Error as error:
        return "Authorization Violation" in str(error)


async def beat(servers, store, worker_id, credentials, leaving=False):
    names = subjects.Subjects(store.region)
    heartbeat = Heartbeat(
        status=STATUS, holdings=[], database_id=store.database_id, leaving=leaving
    )
    inbox = names.inbox(subjects.worker_name(worker_id))
    async with connected(servers, credentials, inbox) as client:
        answer = await client.request(names.heartbeats(worker_id), encode_heartbeat(heartbeat), 120)
    return msgspec.json.decode(answer.data, type=HeartbeatReply)


async def test_workers_and_tenants_are_shut_out_alone(region, servers, store, bus, settings):
    async with region(**settings) as running, operator_of(running, store) as operator:
        await a_forgotten_worker_needs_a_new_invitation(servers, store, bus, settings, operator)
        await a_tenants_old_credentials_open_nothing(servers, store, settings, running, operator)
        await a_live_worker_gets_nothing_more(store, bus, running, operator)
        history = (await operator.get("/events", params={"limit": 1000})).json()["items"]
        revoked = [each["data"] for each in history if each["type"].endswith("revoked")]
        assert revoked == [
            {"worker_id": "rack"},
            {"worker_id": "rack--2"},
            {"tenant_id": running.tenant_id},
            {"worker_id": "w"},
        ]


async def a_forgotten_worker_needs_a_new_invitation(servers, store, bus, settings, operator):
    seed = servers.account_seed_file.read_text()
    old = keyring.worker_files(store.region, "rack", bytes(32), seed)
    elsewhere = keyring.worker_files("other", "rack", bytes(32), seed)
    assert not (await beat(servers, store, "rack", old["worker.creds"], leaving=True)).is_revoked
    async with connected(servers, old["snapshotter.creds"]) as snapshotter:
        assert (await operator.delete("/workers/rack")).status_code == 204
        await until(lambda: asyncio.sleep(0, not snapshotter.is_connected))
    for name in ("worker.creds", "snapshotter.creds"):
        assert await is_refused(servers, old[name])
        assert not await is_refused(servers, elsewhere[name])

    # NATS still admits credentials with a random key, such as those of 0.1.0.
    with open(servers.credentials(subjects.worker_permissions(store.region, "rack"))) as file:
        reply = await beat(servers, store, "rack", file.read())
    assert reply == HeartbeatReply("", 0, is_revoked=True)
    assert [each.id for each in await workers.list_workers(store)] == ["w"]
    await until(lambda: has_no_consumers(bus, "rack"))

    fresh = read_invitation((await admin(settings, "invite", "rack")).encode())
    assert fresh.worker_id == "rack--2"
    assert (await beat(servers, store, "rack--2", fresh.credentials["worker"])).lease_s
    assert await admin(settings, "revoke", "rack--2") == "rack--2 is revoked."
    await until(lambda: is_refused(servers, fresh.credentials["worker"]))
    assert await is_refused(servers, old["worker.creds"])
    for name in ("rack", "rack--2"):
        assert await revocations.usable_worker_id(store, name) == "rack--3"
    assert (await operator.post("/workers/Not.An.Id/revoke")).status_code == 400


async def has_no_consumers(bus, worker_id):
    streams = bus.subjects.order_stream, bus.subjects.transfer_stream
    names = [each.name for stream in streams for each in await bus.jetstream.consumers_info(stream)]
    return not {subjects.worker_name(worker_id), subjects.snapshotter_name(worker_id)} & {*names}


async def a_tenants_old_credentials_open_nothing(servers, store, settings, running, operator):
    names = subjects.Subjects(store.region)

    async def count_of(client, reader):
        try:
            return (
                await client.jetstream().stream_info(names.tenant_stream(reader))
            ).state.messages
        except NotFoundError:
            return None

    async def grant():
        credentials = await admin(settings, "tenant", "stream", "acme")
        reader = await revocations.reader_of(store, running.tenant_id)
        async with connected(servers, credentials, names.inbox(reader)) as client:
            await until(lambda: count_of(client, reader))
        return credentials

    created = await running.api.post("/v1/sandboxes?wait=60")
    assert created.json()["state"] == "succeeded"
    old = await grant()
    assert (await operator.post("/tenants/acme/stream/revoke")).status_code == 204
    assert (await operator.post("/tenants/nobody/stream/revoke")).status_code == 404
    await grant()
    await until(lambda: is_refused(servers, old))
    own = settings["nats_tenants_credentials_file"].read_text()
    async with connected(servers, own, names.inbox(subjects.SCHEDULER)) as client:

        async def is_deleted():
            return await count_of(client, running.tenant_id) is None

        await until(is_deleted)

        # A restore has undone the stream's last event, so it starts over, also under its new name.
        reader = await revocations.reader_of(store, running.tenant_id)
        stream, name = client.jetstream(), names.tenant_stream(reader)
        (subject,) = (await stream.stream_info(name)).config.subjects
        await store.pool.execute("INSERT INTO epochs VALUES (1000002, 1000000)")
        await stream.publish(subject.replace(">", "x"), headers={"Sandlot-Position": "1000001"})
        await running.api.put("/v1/secrets/next", json={"value": "an event"})

        async def has_started_over():
            with suppress(NotFoundError):
                return await stream.get_last_msg(name, subject.replace(">", "*.secret.set"))

        await until(has_started_over)


async def a_live_worker_gets_nothing_more(store, bus, running, operator):
    (box,) = (await running.api.get("/v1/sandboxes")).json()["items"]
    await bus.ask(bus.subjects.secrets("w"), box["id"].encode(), 120)
    for _ in range(2):
        assert (await operator.post("/workers/w/revoke")).status_code == 204
    assert await workers.address_of(store, "w") is None
    with pytest.raises(nats.errors.TimeoutError):
        await bus.ask(bus.subjects.secrets("w"), box["id"].encode(), 0.5)
    await until(lambda: has_no_consumers(bus, "w"))
    body = {"env": {"TOKEN": "secret"}, "queue_timeout_s": 0}
    refusal = await running.api.post("/v1/sandboxes?wait=60", json=body)
    assert re.search("no_capacity|unavailable", refusal.text), refusal.text
    assert {each.sandbox_id for each in running.worker.orders} == {box["id"]}


def test_a_long_name_leaves_room_for_its_generation():
    stems = {revocations.stem_of("a" * 62 + end) for end in "bc"}
    assert len(stems) == 2
    for stem in stems:
        assert len(f"{stem}--9999") <= 63 and revocations.stem_of(f"{stem}--2") == stem
