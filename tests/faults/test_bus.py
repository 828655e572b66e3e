"""NATS closes a connection on an error of protocol, after which its client never reconnects."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import httpx

from tests.stacks import eventually
from tests.support import DIRECT

SERVICES = ("api", "scheduler", "worker", "snapshotter")


def test_each_service_that_is_thrown_off_the_bus_exits_and_is_started_again(api, stack):
    box = api.create()
    api.output(box, "echo kept > /tmp/file")
    first_pids = [stack.pid(name) for name in SERVICES]
    configuration = stack.data_dir / "nats/server.conf"
    usual = configuration.read_text()

    @eventually
    def all_have_exited():
        with suppress(httpx.TransportError):  # This has the api publish.
            httpx.get(f"{stack.url}/readyz", **DIRECT)
        assert not [pid for pid in first_pids if Path(f"/proc/{pid}").exists()]

    configuration.write_text(f"{usual}\nmax_control_line: 24\n")
    os.kill(stack.pid("nats"), signal.SIGHUP)
    try:
        all_have_exited()
    finally:
        configuration.write_text(usual)
        stack.kill("nats")  # A second reload would leave NATS 2.9 without a working JetStream.
    stack.wait_until_ready()
    assert api.output(box, "cat /tmp/file") == "kept"
    api.do("suspend", box)
