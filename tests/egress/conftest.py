from pathlib import Path

import pytest

from tests.api_fixtures import WAIT, Api, succeeded
from tests.egress.internet import small_internet
from tests.stack_fixtures import running_stack

# The shell starts no program for this, which would cost an emulated guest more than the answer.
ASK_THE_PROBE = 'printf %s "$ASK" > /run/ask; printf %s "$(< /run/tell)"'


@pytest.fixture(scope="package")
def internet(tmp_path_factory):
    with small_internet(tmp_path_factory.mktemp("internet")) as made:
        yield made


@pytest.fixture(scope="package")
def stack(internet):
    """On servers of its own, since those of the session are outside its namespace."""
    with running_stack(**internet.settings) as started:
        yield started


class Box:
    def __init__(self, api, sandbox_id):
        self.api, self.id = api, sandbox_id

    def sh(self, script, **options):
        return self.api.output(self.id, script, **options)

    def probe(self, expression):
        return self.sh(ASK_THE_PROBE, env={"ASK": expression}, user="root")

    def put(self, path, content):
        place = {"path": path, "user": "root"}
        self.api.put(
            f"/v1/sandboxes/{self.id}/files", params=place, content=content
        ).raise_for_status()

    def set_network(self, **policy):
        succeeded(self.api.put(f"/v1/sandboxes/{self.id}/network", json=policy, params=WAIT))

    def events(self, type):
        return [event["data"] for event in self.api.history(sandbox_id=self.id, type=type)]


@pytest.fixture(scope="package")
def with_probe(stack, internet):
    """The id of a snapshot in which the probe runs."""
    with Api(stack) as api:
        box = Box(api, api.create())
        box.put("/run/site-root.pem", internet.root_certificate)
        box.put("/run/probe.py", Path(__file__).with_name("probe.py").read_bytes())
        box.sh("mkfifo /run/ask /run/tell; python3 /run/probe.py &> /run/log &", user="root")
        assert box.probe("6 * 7") == "42"
        return api.do("snapshots", box.id)["result"]["snapshot_id"]


@pytest.fixture
def new_box(api, with_probe, internet):
    def make(**policy):
        box = Box(api, api.create(snapshot_id=with_probe, network=policy))
        internet.seen.clear()
        return box

    return make
