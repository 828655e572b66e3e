"""Each kind of message, at the largest that the limits allow."""

import asyncio
from functools import partial

import msgspec
from msgspec.structs import replace

from sandlot_api.http.inputs import MAX_ENV_BYTES
from sandlot_shared.bus.heartbeats import encode_heartbeat
from sandlot_shared.bus.sizes import MAX_MESSAGE_BYTES
from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import Failure
from sandlot_shared.protocol.messages import Heartbeat, Phase, Report
from sandlot_shared.protocol.subscriptions import cloud_event
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.activity_buffer import ActivityBuffer
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.store.config import host_lists
from sandlot_shared.store.log import history
from sandlot_worker.builds.log import BuildLog
from tests.api_fixtures import WAIT, refused, succeeded
from tests.bus.conftest import CAPTURE
from tests.store.samples import STATUS
from tests.store.test_relay import running as running_task

LONGEST_REGION = "r" * 16
MOST_SLOTS, MOST_FAILED = 1024, 200


async def test_a_dockerfile_that_would_not_fit_the_bus_is_refused(region, store):
    async with region() as running:
        for body, status, code, limit in (
            ({"dockerfile": "\1" * 90_000}, 413, "too_large", "524288"),
            ({"dockerfile": "a" * 131_073}, 400, "invalid_request", "131072"),
            (
                {"dockerfile": "", "args": {"A": "a" * 70_000}, "secrets": {"b": "b" * 70_000}},
                *(400, "invalid_request", "args, secrets"),
            ),
        ):
            answer = await running.api.post("/v1/templates/any/builds", json=body)
            refused(answer, status, code, limit)
    assert not await store.pool.fetch("SELECT FROM events WHERE starts_with(stream_id, 'tp')")


async def test_a_build_and_a_fork_at_every_limit_fit_as_events_and_as_orders(region, store):
    def hosts(kind):
        return [f"{kind}{n:03}.{'.'.join(['a' * 60] * 4)}.test:65535" for n in range(256)]

    injection = {"secret": "s" * 63, "header": "h" * 128, "basic_user": "\U0001f600" * 128}
    network = {"allow": hosts("a"), "deny": hosts("d"), "passthrough": hosts("p")}
    network["inject"] = [injection | {"host": host} for host in hosts("a")[:32]]
    env = {"A" * (MAX_ENV_BYTES - len('{"":""}')): ""}
    metadata = {f"{number:02}" + "\1" * 126: "\1" * 1024 for number in range(64)}
    dockerfile = "FROM base\n#" + "\1" * 87_000
    async with region() as running:

        async def do(path, **body):
            return succeeded(await running.api.post(path, json=body, params=WAIT))

        await running.api.put(f"/v1/secrets/{'s' * 63}", json={"value": "x"})
        body = {"dockerfile": dockerfile, "args": env, "network": network}
        too_large = await running.api.post("/v1/templates/any/builds", json=body)
        refused(too_large, 422, "unsatisfiable", "BuildKit's VM")
        await do("/v1/templates/any/builds", disk_mib=2048, **body)
        assert len(msgspec.json.encode(running.worker.orders[0])) > 0.85 * MAX_MESSAGE_BYTES
        parent = await do("/v1/sandboxes", env=env, network=network)
        fork = await do(f"/v1/sandboxes/{parent['sandbox_id']}/fork", metadata=metadata)
        assert fork["result"]["errors"] == []
    scan = await history.scan(store, running.tenant_id, limit=1000)
    largest = max(len(msgspec.json.encode(cloud_event(each, store.region))) for each in scan.events)
    assert 0.8 * MAX_MESSAGE_BYTES < largest <= MAX_MESSAGE_BYTES


async def test_a_batch_of_the_longest_activity_fits():
    batches = asyncio.Queue()
    activity = ActivityBuffer(batches.put)
    log = BuildLog(partial(activity.add, new_id(Kind.SANDBOX, LONGEST_REGION)))
    log.write(b"\1" * 2**20)
    async with running_task(activity.run()):
        size_bytes = len(msgspec.json.encode(await asyncio.wait_for(batches.get(), 60)))
    assert MAX_MESSAGE_BYTES / 2 < size_bytes <= MAX_MESSAGE_BYTES


async def test_the_largest_secrets_reach_the_worker(region, bus):
    values = {f"s{number}": "\U0001f600" * 8192 for number in range(32)}
    inject = [{"host": "a.test", "secret": name, "header": name} for name in values]
    async with region() as running:
        for name, value in values.items():
            await running.api.put(f"/v1/secrets/{name}", json={"value": value})
        body = {"network": {"allow": ["a.test"], "inject": inject}}
        box = succeeded(await running.api.post("/v1/sandboxes", json=body, params=WAIT))[
            "sandbox_id"
        ]
        sealed = await bus.ask(bus.subjects.secrets("w"), box.encode(), 60)
    assert keys.open_env(keys.worker_key(running.key, "w"), f"secrets:{box}", sealed) == values


async def test_a_heartbeat_reply_holds_full_host_lists_and_any_number_of_pools(region, store):
    hosts = [f"{number}.{'a' * 60}.test" for number in range(host_lists.MAX_BYTES // 75)]
    await host_lists.put(store, "all", hosts)
    await store.pool.execute(
        """
        INSERT INTO templates
            (id, tenant_id, name, has_versions, tags, pool_size, is_building, document)
        SELECT n, 'tn', n, true, jsonb_build_object('latest', n::text), 1, false, '{}'
        FROM generate_series(1, 25000) AS n;
        INSERT INTO snapshots (id, tenant_id, template_id, document)
        SELECT n, 'tn', n,
            format('{"snapshot": {"layer": {"id": "%s"}}}', repeat('l', 30) || n)::jsonb
        FROM generate_series(1, 25000) AS n;
        ANALYZE templates, snapshots
        """
    )
    async with region() as running:
        reply = running.worker.reply
    assert len(msgspec.json.encode(reply)) > MAX_MESSAGE_BYTES
    assert (reply.host_lists, len(reply.template_pools)) == ({"all": hosts}, 25_000)


def test_a_full_workers_heartbeat_holds_every_sandbox_and_the_rest_takes_turns():
    failure = Failure(Cause.SNAPSHOT_INCOMPATIBLE, "\1" * 100 + '"' * 100)
    holdings = [
        Report(
            sandbox_id=new_id(Kind.SANDBOX, LONGEST_REGION),
            instance=new_id(Kind.OPERATION, LONGEST_REGION),
            epoch=10**3,
            version=10**6,
            phase=Phase.RUNNING,
            source="base_snapshot",
            idle_s=1e6 / 3,
            held=failure,
            failure=failure,
            capture=replace(CAPTURE, cpu_features="avx512_vp2intersect " * 100),
        )
        for _ in range(MOST_SLOTS + MOST_FAILED)
    ]
    layers = [new_id(Kind.LAYER, LONGEST_REGION) for _ in range(30_000)]
    heartbeat = Heartbeat(status=STATUS, holdings=holdings, database_id="", layers=layers)
    payloads = [encode_heartbeat(heartbeat) for _ in range(2)]
    assert max(map(len, payloads)) <= MAX_MESSAGE_BYTES
    one, other = (msgspec.json.decode(each, type=Heartbeat) for each in payloads)
    assert [(e.sandbox_id, e.rank, e.held.cause) for e in one.holdings] == [
        (e.sandbox_id, e.rank, e.held.cause) for e in holdings
    ]
    captured = [{e.sandbox_id for e in each.holdings if e.capture} for each in (one, other)]
    assert len(captured[0]) > 32
    assert captured[0] != captured[1]
    assert len(one.layers) > 1000
    assert set(one.layers) != set(other.layers)
