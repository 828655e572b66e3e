"""E2B's own SDK, which knows only eu, with a sandbox in us. It runs with no route out."""

import json
import subprocess

import pytest

from scripts.e2b_clients import python_of
from tests.api_fixtures import Api
from tests.egress.internet import no_route_out
from tests.prebuilt import use_prebuilt_data
from tests.stacks import Stack

PROGRAM = """
import sys, httpx
from e2b import Sandbox

box = Sandbox.connect(sys.argv[1])
box.files.write("big", data := bytes(range(256)) * 20_000)
assert box.files.read("big", format="bytes") == data
assert httpx.get(box.download_url("big"), trust_env=False).content == data
reader = box.commands.run("head -n 1", background=True, stdin=True)
box.commands.send_stdin(reader.pid, "across\\n")
assert reader.wait().stdout == "across\\n"
snapshot_id = box.create_snapshot().snapshot_id
child = Sandbox.create(snapshot_id)
assert child.sandbox_id.endswith("us") and child.files.exists("big")
assert child.kill() and box.kill() and Sandbox.delete_snapshot(snapshot_id)
"""


@pytest.mark.soak_only
def test_e2bs_sdk_works_through_another_region():
    python = python_of("newest")
    with no_route_out(), Stack() as stack:
        use_prebuilt_data(stack)
        stack.up("--regions", "eu,us")
        variables = json.loads(stack.cli("env", "--json").stdout)
        with Api(stack) as api:
            argv = [python, "-c", PROGRAM, api.create(region="us")]
            done = subprocess.run(argv, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
