"""A bucket that is slow, stalls or asks for a pause fails no transfer. One that is down does."""

import asyncio

import pytest

from sandlot_shared.domain.errors import Failed
from sandlot_snapshotter import object_store
from tests.chaos.bucket_proxy import BucketProxy
from tests.snapshotter.conftest import Snapshotter, transfer
from tests.snapshotter.layers import MIB


@pytest.fixture
def proxy():
    return BucketProxy()


@pytest.fixture
def snapshotter(s3, proxy, data_dir, layers, monkeypatch):
    with proxy.serving(s3.endpoint) as endpoint:
        variables = s3.new_bucket() | {"AWS_ENDPOINT_URL": endpoint}
        for name, value in (variables | {"AWS_ENDPOINT_URL_S3": endpoint}).items():
            monkeypatch.setenv(name, value)
        yield Snapshotter(variables["SANDLOT_STORE_URL"], data_dir)


async def round_trip(snapshotter, layers, *names):
    expected = [layers.contents(name) for name in names]
    for direction in ("store", "fetch"):
        reports = await snapshotter.answers(*(transfer(direction, name) for name in names))
        assert [report.failure for report in reports] == [None] * len(names)
        if direction == "store":
            layers.evict()
    assert [layers.contents(name) for name in names] == expected


async def test_a_stalled_write_and_a_stalled_read(snapshotter, proxy, layers):
    proxy.stalls = [r"^PUT .*/one/[0-9a-f]{64}", r"^GET .*/one/manifest"]
    await round_trip(snapshotter, layers, layers.make("one", disk=[layers.noise(0, 8192)]))
    assert not proxy.stalls


async def test_eight_seconds_of_slow_down(snapshotter, proxy, layers):
    proxy.is_refusing = True
    asyncio.get_running_loop().call_later(8, setattr, proxy, "is_refusing", False)
    await round_trip(snapshotter, layers, layers.make("one", disk=[layers.noise(0, MIB)]))
    assert proxy.refused


async def test_an_uplink_of_ten_megabits(snapshotter, proxy, layers):
    proxy.uplink_bytes_per_s = 10**7 / 8
    names = [layers.make(name, disk=[layers.noise(0, 8 * MIB)]) for name in ("one", "two")]
    await round_trip(snapshotter, layers, *names)


async def test_an_uplink_too_slow_for_the_first_try(snapshotter, proxy, layers, monkeypatch):
    monkeypatch.setattr(object_store, "_SILENCE_S", 0)
    monkeypatch.setattr(object_store, "_WRITE_BYTES_PER_S", MIB)
    proxy.uplink_bytes_per_s = MIB * 0.7
    data = layers.random.randbytes(2 * MIB)
    await snapshotter.objects.put("chunk", data)
    assert await snapshotter.objects.get("chunk", len(data)) == data


async def test_the_check_follows_the_bucket_and_leaves_nothing(snapshotter, proxy):
    await snapshotter.objects.check("w")
    proxy.is_refusing = True
    with pytest.raises(Failed, match="cannot use the object store: SlowDown"):
        await snapshotter.objects.check("w")
    proxy.is_refusing = False
    await snapshotter.objects.check("w")
    assert not snapshotter.sizes()
