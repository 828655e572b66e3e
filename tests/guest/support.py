"""Short ways to say things to an agent."""

import uuid
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from sandlot_shared.domain.errors import RequestError
from sandlot_shared.protocol import calls


@dataclass
class Result:
    stdout: bytes
    stderr: bytes
    gaps: list[calls.Gap]
    last: calls.Answer


def command(shell=None, **fields):
    fields = {"id": uuid.uuid4().hex, "fingerprint": "same", "attach": True} | fields
    return calls.StartCommand(shell=shell, **fields)


async def collect(answers):
    answers = [answer async for answer in answers]
    outputs = [answer for answer in answers if isinstance(answer, calls.Output)]
    return Result(
        stdout=b"".join(output.data for output in outputs if output.stream == "stdout"),
        stderr=b"".join(output.data for output in outputs if output.stream == "stderr"),
        gaps=[answer for answer in answers if isinstance(answer, calls.Gap)],
        last=answers[-1],
    )


async def pieces(*parts):
    for part in parts:
        yield part


@contextmanager
def refused(code, naming=""):
    with pytest.raises(RequestError) as caught:
        yield
    assert caught.value.code == code, caught.value.message
    assert naming in caught.value.message


class Guest:
    def __init__(self, agent):
        self.agent = agent

    async def ask(self, call, chunks=None):
        return await collect(self.agent.call(call, chunks))

    async def run(self, shell=None, **fields):
        return await self.ask(command(shell, **fields))

    async def sh(self, shell, **fields):
        """The output of a script that must succeed."""
        result = await self.run(shell, **fields)
        assert (result.last.outcome, result.last.exit_code) == ("exited", 0), result
        return result.stdout.decode().strip()

    async def start(self, shell, **fields):
        call = command(shell, attach=False, **fields)
        await self.ask(call)
        return call.id

    async def start_until_output(self, shell, **fields):
        """The command's id, and the answers that follow its first output."""
        call = command(shell, **fields)
        answers = self.agent.call(call)
        assert await anext(answers) == calls.Done()
        assert isinstance(await anext(answers), calls.Output)
        return call.id, answers

    async def until(self, condition):
        await self.sh(f"until {condition}; do sleep 0.05; done", timeout_s=120)

    async def write(self, path, *parts, **fields):
        return (await self.ask(calls.WriteFile(path, **fields), pieces(*parts))).last

    async def read(self, path, **fields):
        answers = [answer async for answer in self.agent.call(calls.ReadFile(path, **fields))]
        return b"".join(chunk.data for chunk in answers[1:-1])
