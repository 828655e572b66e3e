"""`sandlot mcp`, through the official client."""

import re
import sys

import mcp

from sandlot import Sandbox
from sandlot_cli.mcp_server import MOST_BYTES


async def test_a_model_can_do_a_whole_job_and_reaches_only_its_own_sandboxes(cli, client):
    arguments = ["-m", "sandlot_cli", "mcp", "--allow", "allowed.test", "--idle-timeout", "15m"]
    arguments.append("--record")
    server = mcp.StdioServerParameters(command=sys.executable, args=arguments, env=cli.environment)
    async with mcp.Client(server) as session:

        async def call(tool, fails=False, **given):
            result = await session.call_tool(tool, given)
            (content,) = result.content
            assert result.is_error == fails, content.text
            assert len(content.text.encode()) < MOST_BYTES + 200
            return content.text

        listed = (await session.list_tools()).tools
        assert len(listed) == 9 and all(each.description for each in listed)
        box = await call("create_sandbox", name="work")
        info = Sandbox.get(box, client=client).info()
        assert (info.idle_timeout_s, info.record) == (900, True)
        assert await call("list_sandboxes") == f"{box} running work"

        long = "a" + "é" * MOST_BYTES
        await call("write_file", sandbox="work", path="new/long.txt", content=long)
        text, offset = "", "0"
        while offset:
            part = await call("read_file", sandbox=box, path="new/long.txt", offset=int(offset))
            part, offset = re.fullmatch(r"(.*?)(?:\n\[more .*=(\d+)\])?", part).groups()
            text += part
        assert text == long
        assert "not text" in await call("read_file", True, sandbox=box, path="/bin/sh")
        assert "missing" in await call("read_file", True, sandbox=box, path="missing")

        noisy = "seq 100000; echo oops >&2; getent hosts forbidden.test"
        said = await call("run_command", sandbox=box, command=noisy)
        assert said.startswith("exit code 2 (exited)\nstdout:\n1\n2\n")
        assert all(e in said for e in ("left out", "\n100000\n", "oops", "denied forbidden.test"))
        assert "timed_out" in await call(
            "run_command", sandbox=box, command="sleep 99", timeout_s=0.5
        )

        shell = await call("create_session", sandbox=box, cwd="new")
        await call("run_command", sandbox=box, command="x=$(ls)", session=shell)
        assert "long.txt" in await call(
            "run_command", sandbox=box, command="echo $x", session=shell
        )

        snapshot = await call("snapshot_sandbox", sandbox=box)
        await call("delete_sandbox", sandbox=box)
        copy = await call("create_sandbox", snapshot_id=snapshot)
        assert "long.txt" in await call("run_command", sandbox=copy, command="ls", cwd="new")

        foreign = Sandbox.create(client=client)
        assert "not made through" in await call("delete_sandbox", True, sandbox=foreign.id)
        assert foreign.info().state == "running"
