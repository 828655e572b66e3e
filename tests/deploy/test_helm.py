"""The chart on a real API server, with its pods' own commands and settings."""

import json
import socket
import time

import asyncpg
import httpx
import pytest
import yaml

from sandlot import Sandbox
from sandlot_cli.deploy import enrolment
from sandlot_cli.errors import CliError
from sandlot_shared.runtime import keys
from tests.chaos.hosts import BRIDGE_ADDRESS
from tests.deploy.kubernetes import CHART, Kubernetes, Release
from tests.deploy.programs import busy_sandbox, tool
from tests.s3_fixtures import S3Server
from tests.stacks import eventually
from tests.support import DIRECT, run_in_thread

LEAST = {"image": "sandlot:1", "databaseSecret": "database", "store": {"url": "s3://bucket"}}


def helm(*arguments, values, check=True):
    return tool("helm", *arguments, CHART, "--values", "-", input=json.dumps(values), check=check)


@pytest.mark.parametrize(
    ("wrong", "mentions"),
    [
        ({"image": ""}, "image"),
        ({"pols": {}}, "pols"),
        ({"pools": {"no-tenant": 1}}, "no-tenant"),
        ({"nats": {"replicas": 2}}, "replicas"),
        ({"regions": {"hub": {"enabled": True, "tls": True}}}, "nats.names"),
        ({"ingress": {"enabled": True}}, "portsDomain"),
        ({"regions": {"urls": {"eu": "https://eu.test"}}}, "peerKeySecret"),
    ],
)
def test_a_wrong_value_is_named(wrong, mentions):
    refusal = helm("template", values=LEAST | wrong, check=False)
    assert refusal.returncode and mentions in refusal.stderr


def test_it_lints_and_no_rule_of_its_network_policies_is_open_by_mistake():
    helm("lint", "--strict", values=LEAST)
    rendered = list(filter(None, yaml.safe_load_all(helm("template", values=LEAST).stdout)))
    rules = [
        rule for e in rendered if e["kind"] == "NetworkPolicy" for rule in e["spec"]["ingress"]
    ]
    assert [each["ports"] for each in rules if not each.get("from")] == [[{"port": 7900}]]


def test_two_regions_run_and_a_worker_that_is_rolled_loses_nothing(site):
    kubernetes, database = Kubernetes(site), site.host("database")
    site.start_postgres(database)
    site.cleanup.callback((s3 := S3Server(site.new_folder("s3"), BRIDGE_ADDRESS)).close)
    s3.start()
    bucket, peer_key = s3.new_bucket(), keys.new_key().hex()
    server = f"postgresql://sandlot@{database.address}"

    async def add_database():
        await (connection := await asyncpg.connect(f"{server}/sandlot")).execute(
            "CREATE DATABASE us"
        )
        await connection.close()

    run_in_thread(add_database())

    def release(name, database_name, secrets, regions, **more):
        urls = {each: f"https://{each}.test" for each in ("eu", "us")}
        values = LEAST | {
            "region": name,
            "store": {"url": f"{bucket['SANDLOT_STORE_URL']}?region=eu-west-1", "secret": "bucket"},
            "regions": {"urls": urls, "peerKeySecret": "peers", **regions},
            **more,
        }
        # The pods reach each other by address here.
        addresses = [f"198.51.100.{number}" for number in range(10, 30)]
        values["nats"] = {"names": addresses} | values.get("nats", {})
        secrets |= {
            "database": {"url": f"{server}/{database_name}"},
            "bucket": {name: value for name, value in bucket.items() if name.startswith("AWS_")},
            "peers": {"peer.key": peer_key},
        }
        return Release(kubernetes, name, values, secrets)

    eu = release(
        *("eu", "sandlot", {}, {"hub": {"enabled": True, "tls": True}}),
        pools={"base": 0, "default/mine": 1},
        settings={"SANDLOT_COLLECT_AFTER_S": 10_000_000},
        api={"host": "eu.test", "portsDomain": "ports.test"},
        ingress={"enabled": True, "tlsSecret": "certificate"},
    )
    pods = [*eu.start_nats(), *map(eu.start, ("enroller", "scheduler", "api"))]
    first = eu.start("worker", node="ip-1.eu.compute.test")
    for pod in (*pods, first):
        eu.wait_until_ready(pod)
    url, key = f"http://{eu.places['sandlot-api']}:7900", eu.secret("sandlot-api-key")["key"]
    box, is_whole = busy_sandbox(url, key)
    assert box.port(80).url.startswith(f"https://80-{box.id}.ports.test")

    with socket.create_connection((pods[0].host.address, 4222)) as plain:
        assert json.loads(plain.makefile().readline().removeprefix("INFO"))["tls_required"]

    tls_key = bytes.fromhex(eu.secret("sandlot-enrolment")["tls.key"])
    for token in (eu.token_of(pods[-1], "sandlot-enrolment"), eu.token_of(first), "nonsense"):
        with pytest.raises(CliError, match="403"):
            enrolment.enrol(f"https://{eu.places['sandlot-enroller']}:7902", tls_key, token)

    # An upgrade: the hook runs again, and a worker's pod is replaced.
    before = eu.secret("sandlot-keys")
    eu.run_hook()
    assert all(eu.secret("sandlot-keys")[e] == before[e] for e in ("encryption.key", "trust.conf"))
    eu.wait_until_ready(eu.start("worker", node="second"))
    eu.delete_pod(first)
    assert is_whole()
    placed_on = [each.data["worker_id"] for each in box.events(type="sandbox.placed")]
    assert placed_on == [enrolment.worker_id_of("ip-1.eu.compute.test"), "second"]

    box.client.templates.build("mine", sandbox_id=box.id)

    @eventually
    def comes_from_a_pool():
        time.sleep(3)
        with Sandbox.create("mine", client=box.client) as other:
            assert other.source == "warm_pool"

    comes_from_a_pool()

    hub = {"hubUrl": f"tls://{pods[0].host.address}:7422", "hubSecret": "hub"}
    hub["urls"] = {"eu": url, "us": "https://us.test"}
    us = release("us", "us", {"hub": eu.secret("sandlot-leaf")}, hub, nats={"replicas": 1})
    us.start_nats()
    far = f"http://{us.start('api').host.address}:7900"

    headers = {"Authorization": f"Bearer {key}"}

    @eventually
    def is_seen_from_afar():
        answer = httpx.get(f"{far}/v1/sandboxes/{box.id}", headers=headers, **DIRECT)
        assert answer.json().get("region") == "eu"

    is_seen_from_afar()
    box.files.write("note", "from afar")
    note = httpx.get(
        f"{far}/v1/sandboxes/{box.id}/files?path=note", headers=headers, timeout=60, **DIRECT
    )
    assert note.text == "from afar"
