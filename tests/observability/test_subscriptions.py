import asyncio
import json
import os
import re
import shutil
import socket
from collections import Counter
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from itertools import islice

import nats
import nats.js.errors
import pytest
from cloudevents.core.formats.json import JSONFormat
from nats.js.api import ConsumerConfig, DeliverPolicy

from sandlot import AuthenticationError, Sandbox
from sandlot_shared.domain.events import BuildOutput
from sandlot_shared.protocol.messages import ActivityEvent
from sandlot_shared.protocol.subscriptions import Place, cursor_at
from sandlot_shared.store.log import activity
from sandlot_shared.store.projections import sandboxes
from scripts import event_reference
from tests.api_fixtures import refused
from tests.chaos.hosts import frozen
from tests.stacks import eventually


def ids(events):
    return [each.id for each in events]


def test_the_reference_page_is_that_of_the_code():
    assert event_reference.PAGE.read_text() == event_reference.render()


def test_live_events_are_filtered_as_the_history_is_and_resume_from_any_cursor(client):
    filters = [
        {},
        {"type": ["command.*", "sandbox.paused"]},
        {"metadata": {"team": "red"}},
        {"metadata": {"team": "red"}, "type": "sandbox.*"},
    ]
    red = Sandbox.create(client=client, metadata={"team": "red", "more": "x"})
    red.run("true")
    filters.append({"sandbox_id": red.id})
    with ExitStack() as cleanup:
        streams = [cleanup.enter_context(closing(client.events(follow=True, **e))) for e in filters]
        seen = [[next(each)] for each in streams]
        blue = Sandbox.create(client=client, metadata={"team": "blue"})
        for box in (blue, red):
            box.run("false")
            box.pause()

        @eventually
        def recorded():
            assert len(list(client.events(type="command.exited"))) == 3

        recorded()
        for wanted, stream, so_far in zip(filters, streams, seen, strict=True):
            expected = list(client.events(**wanted))
            assert ids([*so_far, *islice(stream, len(expected) - 1)]) == ids(expected)
            with closing(client.events(follow=True, cursor=expected[1].cursor, **wanted)) as again:
                assert ids(islice(again, len(expected) - 2)) == ids(expected[2:])
    assert {each.subject for each in client.events(**filters[2])} == {red.id}
    kinds = {each.type for each in client.events(**filters[1])}
    assert kinds == {"command.started", "command.exited", "sandbox.paused"}


def test_events_are_cloud_events_by_that_projects_own_reader(api):
    box = api.create()
    for event in eventually(api.history)(sandbox_id=box):
        read = JSONFormat().read(None, json.dumps(event))
        assert (read.get_subject(), read.get_data()) == (event["subject"], event["data"])
        assert event["subject"] == box
        assert read.get_dataschema().startswith(f"urn:sandlot:event:{event['type']}:")
    refused(
        api.get("/v1/events?type=sandbox.paused&type=comand.*"), 400, "invalid_request", "comand"
    )


def test_a_cursor_from_beyond_the_end_is_refused(api):
    beyond = cursor_at("local", Place(10**12))
    refused(api.get("/v1/events", params={"cursor": beyond}), 400, "invalid_request", "beyond")


def test_a_subscriber_that_reads_nothing_holds_up_nobody_and_misses_nothing(stack, tenant, client):
    box, flood = Sandbox.create(client=client), 6000

    async def write_much(store):
        worker_id = (await sandboxes.load(store, box.id)).worker_id
        for batch in range(flood // 200):
            event, now = BuildOutput("x" * 2000), datetime.now(UTC)
            items = [ActivityEvent(f"{batch}-{n}", box.id, now, event) for n in range(200)]
            await activity.append(store, worker_id, items)

    with socket.socket() as stalled, closing(client.events(follow=True)) as lively:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.settimeout(60)
        stalled.connect(("127.0.0.1", int(stack.url.rpartition(":")[2])))
        stalled.sendall(
            f"GET /v1/events HTTP/1.1\r\nHost: api\r\nAccept: text/event-stream\r\n"
            f"Authorization: Bearer {tenant.api_key}\r\n\r\n".encode()
        )
        seen = [next(lively)]
        stack.with_store(write_much)
        box.pause()
        missing = Counter({"build.output": flood, "sandbox.paused": 1})
        while +missing:
            seen.append(next(lively))
            missing[seen[-1].type] -= 1
        with stalled.makefile("rb") as lines:
            data = (json.loads(line[6:]) for line in lines if line.startswith(b"data: "))
            assert [each["id"] for each in islice(data, len(seen))] == ids(seen)


def test_a_revoked_key_gets_no_more_events(stack, tenant, client):
    issued = json.loads(stack.cli("admin", "key", "create", tenant.name, "--json").stdout)
    box = Sandbox.create(client=client)
    with type(client)(stack.url, issued["key"]) as doomed:
        stream = doomed.events(follow=True, type="sandbox.*")
        while next(stream).type != "sandbox.created":
            pass
        stack.cli("admin", "key", "revoke", issued["id"])
        box.pause()
        with pytest.raises(AuthenticationError):
            next(stream)


def test_the_command_follows_only_what_is_new_and_prints_no_control_code(client, cli):
    hostile = "\x1b]0;x\x07\n\u202e"
    box = Sandbox.create(client=client, metadata={"team": "red"})
    with cli.start("events", "--new", "-m", "team=red", "--type", "sandbox.*") as following:
        try:
            os.set_blocking(following.stdout.fileno(), False)

            @eventually
            def first_line():
                box.update(metadata={"team": "red", "note": hostile, "at": str(datetime.now())})
                line = following.stdout.readline()
                assert line
                return line.decode()

            line = first_line()
        finally:
            following.kill()
    assert "sandbox.updated" in line
    for text in (line, cli.text("ls"), cli.text("inspect", box.id)):
        assert ascii(hostile)[1:-1] in text


async def test_a_tenant_reads_its_own_jetstream_stream_and_no_other(
    stack, tenant, client, tmp_path
):
    def stream_of(name):
        given = stack.cli("admin", "tenant", "stream", name)
        (path := tmp_path / f"{name}.creds").write_text(given.stdout)
        return str(path), *re.search(
            r"server (.+), stream (.+), subjects (.+)>, inbox prefix (.+)", given.stderr
        ).groups()

    box = Sandbox.create(client=client)
    (credentials, url, stream, prefix, inbox), (*_, others, _, _) = (
        stream_of(tenant.name),
        stream_of("default"),
    )
    errors = []

    async def note(error):
        errors.append(str(error))

    options = {"user_credentials": credentials, "inbox_prefix": inbox, "error_cb": note}
    async with await nats.connect(url, **options) as connection:
        jetstream = connection.jetstream(timeout=2)

        @eventually
        async def read_all(subject=None, **config):
            try:
                made = await jetstream.add_consumer(
                    stream, ConsumerConfig(filter_subject=subject, **config)
                )
                pulling = await jetstream.pull_subscribe_bind(made.name, stream)
                messages = await pulling.fetch(made.num_pending or 1)
                await jetstream.delete_consumer(stream, made.name)
            except (nats.js.errors.NotFoundError, TimeoutError) as error:
                raise AssertionError from error
            return [json.loads(each.data)["id"] for each in messages]

        @eventually
        async def has_all():
            expected = ids(client.events())
            assert await read_all() == expected
            return expected

        await has_all()
        stack.kill("scheduler")
        box.pause()
        everything = await has_all()
        from_third = {"deliver_policy": DeliverPolicy.BY_START_SEQUENCE, "opt_start_seq": 3}
        assert (await read_all(**from_third))[0] == everything[2]
        paused = await read_all(f"{prefix}*.sandbox.paused")
        assert paused == ids(client.events(type="sandbox.paused"))

        with frozen([stack.pid("nats")]):
            shutil.rmtree(next(stack.data_dir.glob(f"nats/jetstream/*/streams/{stream}")))
            stack.kill("nats")
        assert (await has_all())[: len(everything)] == everything

        errors.clear()
        for subject in (f"$JS.API.STREAM.INFO.{others}", f"$JS.API.STREAM.PURGE.{stream}"):
            await connection.publish(subject)
        await connection.subscribe("sandlot.>")
        await connection.flush()
        await asyncio.sleep(0.2)
        assert sum("permissions violation" in each for each in errors) == 3

        @eventually
        async def is_gone():
            try:
                assert not await jetstream.stream_info(stream)
            except nats.js.errors.NotFoundError:
                return

        stack.cli("admin", "tenant", "stream", tenant.name, "--off")
        await is_gone()
