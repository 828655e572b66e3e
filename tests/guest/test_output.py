import asyncio
import hashlib
import os

import pytest

from sandlot_guest.commands.output import BUDGET_BYTES, RING_BYTES
from sandlot_shared.domain.errors import Code
from sandlot_shared.protocol.calls import AttachCommand, Done, Exit, Gap, Output, SignalCommand
from sandlot_worker.agent import AgentClient, AgentDisconnected
from tests.guest.support import collect, command, refused

MIB = 1024 * 1024


async def test_text_and_invalid_bytes_arrive_exact(guest):
    data = "漢字🙂é".encode() * 90_000 + b"\xff\xfe\0"
    await guest.write("text", data)
    assert (await guest.run("cat text")).stdout == data
    assert (await guest.run("dd if=text bs=1 count=600")).stdout == data[:600]


async def test_a_slow_reader_holds_the_process_back_and_loses_nothing(guest):
    block = os.urandom(MIB)
    await guest.write("block", block)
    answers = guest.agent.call(command("for i in $(seq 24); do cat block; done; touch written"))
    await anext(answers)
    await asyncio.sleep(2)
    await guest.sh("[ ! -e written ]")
    result = await collect(answers)
    assert hashlib.sha256(result.stdout).digest() == hashlib.sha256(block * 24).digest()
    assert (result.gaps, result.last) == ([], Exit("exited", 0))


async def test_a_stalled_reader_is_left_behind_with_a_gap(guest):
    call = command(f"head -c {8 * MIB} /dev/zero")
    stalled = guest.agent.call(call)
    await anext(stalled)
    lively = await guest.ask(AttachCommand(call.id))
    assert (len(lively.stdout), lively.gaps, lively.last) == (8 * MIB, [], Exit("exited", 0))
    late = await collect(stalled)
    assert late.gaps
    assert len(late.stdout) + sum(gap.size_bytes for gap in late.gaps) == 8 * MIB


async def test_evicted_output_is_a_gap_and_closing_a_reader_frees_the_process(guest):
    _, answers = await guest.start_until_output(f"head -c {4 * MIB} /dev/zero; touch end", id="big")
    await answers.aclose()
    await guest.until("[ -e end ]")
    result = await guest.ask(AttachCommand("big"))
    assert result.gaps == [Gap("stdout", 0, 4 * MIB - RING_BYTES)]
    assert len(result.stdout) == RING_BYTES


async def test_each_reader_starts_at_its_own_offsets(guest):
    await guest.sh("printf abcdef; printf uvwxyz >&2", id="letters")
    result = await guest.ask(AttachCommand("letters", stdout_offset=4, stderr_offset=1))
    assert (result.stdout, result.stderr) == (b"ef", b"vwxyz")
    with refused(Code.INVALID_REQUEST, "offset 7"):
        await guest.ask(AttachCommand("letters", stdout_offset=7))


async def test_without_follow_a_running_command_ends_its_answer_with_done(guest):
    command_id, follower = await guest.start_until_output("echo so far; sleep 300")
    answers = [answer async for answer in guest.agent.call(AttachCommand(command_id, follow=False))]
    assert answers == [Done(), Output("stdout", 0, b"so far\n"), Done()]
    await guest.ask(SignalCommand(command_id, 9))
    assert (await collect(follower)).last == Exit("signaled", 137)


async def test_a_reader_reattaches_by_offset_after_a_disconnect(guest):
    script = "printf one; until [ -e more ]; do sleep 0.05; done; printf two"
    command_id, answers = await guest.start_until_output(script)
    guest.agent.disconnect()
    with pytest.raises(AgentDisconnected):
        await anext(answers)
    await guest.sh("touch more")
    assert (await guest.ask(AttachCommand(command_id, stdout_offset=3))).stdout == b"two"


async def test_the_oldest_output_gives_way_to_the_memory_budget(guest):
    ids = [f"budget{number}" for number in range(BUDGET_BYTES // RING_BYTES + 2)]
    for command_id in ids:
        await guest.run(f"head -c {RING_BYTES} /dev/zero", id=command_id)
    oldest = await guest.ask(AttachCommand(ids[0]))
    assert (oldest.gaps, oldest.last) == ([Gap("stdout", 0, RING_BYTES)], Exit("exited", 0))
    assert len((await guest.ask(AttachCommand(ids[-1]))).stdout) == RING_BYTES


async def test_dropping_stale_connections_spares_the_live_ones(guest):
    """To the agent, a restore looks like a second client."""
    restored = AgentClient(guest.agent._new_socket)
    command_id, stale = await guest.start_until_output("echo up; sleep 300")
    live = restored.call(AttachCommand(command_id))
    await anext(live)
    await restored.drop_stale_connections()
    with pytest.raises(AgentDisconnected):
        await anext(stale)
    await collect(restored.call(SignalCommand(command_id, 9)))
    assert (await collect(live)).last == Exit("signaled", 137)
    restored.disconnect()
    guest.agent.disconnect()
