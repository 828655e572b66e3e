"""One writer fills a whole datastore. That is too many bytes for `make test` and the KVM lab."""

import pytest

from sandlot import SandlotError
from tests.api_fixtures import WAIT
from tests.pressure.small_disks import (
    datastore_of,
    leaving_free,
    stack_on_a_small_disk,
    stopped_for_disk,
)

pytestmark = pytest.mark.soak_only


@pytest.fixture(scope="module")
def stack():
    with stack_on_a_small_disk(12, volume_gib=4) as started:
        yield started


def test_a_sandbox_that_fills_the_datastore_alone_can_be_suspended(api):
    filler = api.create()
    fill = {"shell": "dd if=/dev/zero of=large bs=1M count=3380", "timeout_s": 900}
    api.post(f"/v1/sandboxes/{filler}/commands", json=fill, params=WAIT)
    assert stopped_for_disk(api, filler) == "paused"
    api.do("suspend", filler)
    api.create()


def test_a_build_that_fills_the_datastore_fails_and_gives_the_room_back(api, stack):
    fill = "dd if=/dev/zero of=/var/tmp/large bs=1M count=3380"
    with stack.client() as client, leaving_free(datastore_of(stack), 1900):
        with pytest.raises(SandlotError, match="filling its worker's disk") as failure:
            client.templates.build("large", image="base", ready=fill, ready_timeout_s=900)
        assert failure.value.code == "host_disk_full"
        api.create()
