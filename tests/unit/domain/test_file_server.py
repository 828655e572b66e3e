"""The VM that serves a volume's files: its lease gives way, and it leaves nothing behind."""

import pytest
from msgspec.structs import asdict

from sandlot_shared.domain.errors import RequestError
from sandlot_shared.domain.sandbox import file_server
from sandlot_shared.domain.volume.commands import Commit, Delete
from sandlot_shared.domain.volume.state import describe_volume
from sandlot_shared.protocol.messages import Phase
from tests.unit.domain.model import Model
from tests.unit.domain.test_volumes import CRASH, VolumeModel, come_back, do, finish, lose


def serve(data, server_id="fs1"):
    spec = file_server.spec_for(data.volume, read_only=False)
    return Model(data.streams, server_id, **asdict(spec)).running()


@pytest.fixture
def data():
    return VolumeModel()


def test_a_sandbox_takes_the_lease_and_the_servers_commits_then_change_nothing(data):
    server = serve(data)
    assert describe_volume(data.state, "here").writer_id is None
    data.commit(server)
    late = data.commit()
    server.report()
    writer = data.sandbox()
    assert writer.sandbox.spec.volumes[0].version == 1
    assert data.operations[late].state == "failed"
    with pytest.raises(RequestError, match="change of writer"):
        data.apply(Commit("opx", writer_id=server.id))

    before = data.state
    finish(server)
    assert server.sandbox.state == "running"
    server.tick(idle_s=file_server.IDLE_TIMEOUT_S)
    finish(server)
    assert (server.sandbox.state, data.state) == ("deleted", before)


def test_a_server_takes_the_lease_from_no_one(data):
    server = serve(data)
    with pytest.raises(RequestError, match="has a writer"):
        serve(data, "fs2")
    do(server, "delete")
    data.sandbox()
    with pytest.raises(RequestError, match="has a writer"):
        serve(data, "fs2")


def test_a_volume_is_deleted_under_its_server(data):
    server = serve(data)
    data.apply(Delete("opx"))
    assert do(server, "delete").state == "succeeded"
    assert data.state.is_deleted and not data.streams.layers_in_use


@pytest.mark.parametrize(
    "stop",
    [
        lose,
        lambda server: server.report(phase=Phase.STOPPED, failure=CRASH),
        lambda server: do(server, "suspend"),
    ],
)
def test_one_that_stops_is_deleted_and_never_returns(data, stop):
    server = serve(data)
    order = server.order
    stop(server)
    finish(server)
    assert not come_back(server, order)
    assert (server.sandbox.state, data.state.writer) == ("deleted", None)
