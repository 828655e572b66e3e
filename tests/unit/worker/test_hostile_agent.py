"""The client against an agent on loopback that says whatever a test tells it to."""

import asyncio
import socket
from contextlib import nullcontext

import pytest

from sandlot_guest import protocol
from sandlot_guest.protocol import frame
from sandlot_shared.domain.errors import Code
from sandlot_shared.protocol.calls import AttachCommand, Done, ReadFile, RemoveFile, WriteFile
from sandlot_worker.agent import AgentClient, AgentDisconnected
from sandlot_worker.agent.client import MAX_CONNECTIONS
from tests.guest.support import collect, command, pieces, refused

DONE = frame(protocol.DONE)
SHORT_S = 0.05


def output(offset, data, stream=0):
    return frame(protocol.OUTPUT, protocol.OUTPUT_HEAD.pack(stream, offset) + data)


def gap(offset, size):
    return frame(protocol.GAP, protocol.GAP_BODY.pack(0, offset, size))


def file_end(size):
    return frame(protocol.FILE_END, protocol.FILE_END_HEAD.pack(size) + b"/f")


def new_socket():
    sock = socket.socket()
    sock.setblocking(False)
    return sock


class FakeAgent:
    """Answers each connection's first request, and then neither reads nor writes."""

    def __init__(self):
        self.reply = b""
        self.writers = []
        self.clients = []
        self.asked = asyncio.Event()

    async def serve(self, reader, writer):
        self.writers.append(writer)
        await reader.read(1)
        writer.write(self.reply)
        self.asked.set()

    def client(self, reply, timeout_s=60):
        self.reply = reply
        self.clients.append(
            AgentClient(new_socket, address=self.address, answer_timeout_s=timeout_s)
        )
        return self.clients[-1]


@pytest.fixture
async def fake():
    agent = FakeAgent()
    server = await asyncio.start_server(agent.serve, "127.0.0.1", 0)
    agent.address = server.sockets[0].getsockname()
    yield agent
    server.close()
    for client in agent.clients:
        client.disconnect()
    for writer in agent.writers:
        writer.transport.abort()


GARBAGE = {
    "huge frame": (RemoveFile("f"), protocol.HEADER.pack(2**32 - 1, 1, protocol.DONE)),
    "future version": (RemoveFile("f"), protocol.HEADER.pack(0, 200, protocol.DONE)),
    "unknown kind": (RemoveFile("f"), frame(255)),
    "the platform's code": (RemoveFile("f"), frame(protocol.REFUSED, b"unauthorized\0log in")),
    "no Done first": (command("x"), output(0, b"a")),
    "skipped bytes": (command("x"), DONE + output(1, b"a")),
    "repeated bytes": (command("x"), DONE + output(0, b"a") * 2),
    "empty output": (command("x"), DONE + output(0, b"")),
    "third stream": (command("x"), DONE + output(0, b"a", stream=2)),
    "empty gap": (command("x"), DONE + gap(0, 0)),
    "endless gap": (command("x"), DONE + gap(0, 2**64 - 1)),
    "short exit": (command("x"), DONE + frame(protocol.EXIT, b"\0")),
    "unknown outcome": (command("x"), DONE + frame(protocol.EXIT, b"\4\0")),
    "Done for Exit": (command("x"), DONE + DONE),
    "flood": (AttachCommand("c", follow=False), DONE + b"".join(gap(n, 1) for n in range(2000))),
    "empty chunk": (ReadFile("f"), DONE + frame(protocol.CHUNK)),
    "wrong download size": (ReadFile("f"), DONE + frame(protocol.CHUNK, b"a") + file_end(2)),
    "wrong upload size": (WriteFile("f"), DONE + file_end(2)),
}


@pytest.mark.parametrize("case", GARBAGE)
async def test_garbage_is_a_guest_error(fake, case):
    call, reply = GARBAGE[case]
    with refused(Code.GUEST_ERROR, "agent sent"):
        await collect(fake.client(reply).call(call, pieces(b"a")))


async def test_a_refusals_message_is_bounded_and_clean(fake):
    reply = frame(protocol.REFUSED, b"disk_full\0a\0\xff" + b"x" * 100_000)
    with pytest.raises(Exception, match=r"^a\ufffdx{1,1024}$"):
        await collect(fake.client(reply).call(RemoveFile("f")))


async def test_an_old_agents_refusal_of_a_new_request_says_what_to_do(fake):
    reply = b"invalid_request\0this sandbox's agent (protocol 4) lacks request 41"
    with refused(Code.INVALID_REQUEST, "wake it without its memory"):
        await collect(fake.client(frame(protocol.REFUSED, reply)).call(command("x", session="s")))


@pytest.mark.parametrize(
    ("call", "reply"),
    [
        (RemoveFile("f"), b""),
        (RemoveFile("f"), DONE[:3]),
        (ReadFile("f"), DONE),
        (WriteFile("f"), DONE),
        (command("x", timeout_s=SHORT_S), DONE),
    ],
)
async def test_silence_misses_the_deadline(fake, call, reply):
    with refused(Code.GUEST_ERROR, "did not answer"):
        await collect(fake.client(reply, SHORT_S).call(call, pieces(*[bytes(2**20)] * 64)))


async def test_deadlines_stand_still_while_suspended(fake):
    client = fake.client(b"", timeout_s=0.5)
    waiting = asyncio.create_task(client.prepare(None))
    await fake.asked.wait()
    client.suspend_deadlines()
    await asyncio.sleep(1)
    assert not waiting.done()
    client.resume_deadlines()
    with refused(Code.GUEST_ERROR, "a firewall that does not accept"):
        await waiting


@pytest.mark.parametrize("side", ["agent", "host"])
async def test_a_broken_connection_is_a_disconnect_and_the_next_call_connects_anew(fake, side):
    client = fake.client(DONE + output(0, b"cut")[:-1])
    waiting = asyncio.create_task(collect(client.call(command("x"))))
    await fake.asked.wait()
    if side == "agent":
        fake.writers[0].close()
    else:
        client.disconnect()
    with pytest.raises(AgentDisconnected):
        await waiting
    fake.reply = DONE
    assert (await collect(client.call(RemoveFile("f")))).last == Done()


@pytest.mark.parametrize(("version", "syncs"), [(4, True), (protocol.VERSION, False)])
async def test_an_older_agent_is_told_to_sync_after_a_change(fake, version, syncs):
    done = protocol.HEADER.pack(0, version, protocol.DONE)
    client = fake.client(done + frame(protocol.REFUSED, b"disk_full\0the second request"))
    with refused(Code.DISK_FULL, "second") if syncs else nullcontext():
        await collect(client.call(RemoveFile("f")))


async def test_a_connection_is_reused(fake):
    client = fake.client(DONE + DONE)
    await client.prepare(None)
    await client.prepare(None)
    assert len(fake.writers) == 1


async def test_calls_in_flight_are_limited_but_prepare_gets_through(fake):
    client = fake.client(DONE)
    readers = [client.call(AttachCommand("c")) for _ in range(MAX_CONNECTIONS)]
    for reader in readers:
        await anext(reader)
    with refused(Code.TOO_MANY):
        await collect(client.call(RemoveFile("f")))
    await client.prepare(None)
    for reader in readers:
        await reader.aclose()
