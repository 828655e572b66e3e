"""Pools follow steady demand, within bounds and fairly, and shrink again."""

import random

import pytest

from sandlot_shared.domain.sizes import Size
from sandlot_worker.microvm.pool.sizing import ALL_TENANTS, BuiltIn, PoolSizer

DOCKER = BuiltIn("docker", Size(memory_mib=2048))


def size_of(kind):
    return None if kind == "evicted" else kind.size if isinstance(kind, BuiltIn) else Size()


def sizer_after(streams, max_size=8, max_memory_mib=8192):
    """Each stream is a tenant, a kind and the creates in each 5 s of a minute."""
    sizer = PoolSizer(max_size, max_memory_mib, window_s=120)
    for tenant, kind, creates in streams:
        for now in range(0, 60, 5):
            for _ in range(creates):
                sizer.count_create(tenant, kind, now)
    return sizer


def targets(sizer, set_sizes=None, room=100, now=60):
    return dict(sizer.targets(set_sizes or {}, size_of, room, now))


@pytest.mark.parametrize("creates_per_s", [0.1, 0.3, 1])
def test_after_a_minute_nine_of_ten_random_creates_find_a_clone(creates_per_s):
    sizer, chance = PoolSizer(8, 8192, 120), random.Random(1)
    now, refills, hits = 0, [], []
    while now < 3600:
        now += chance.expovariate(creates_per_s)
        refills = [ready_at for ready_at in refills if ready_at > now]
        is_hit = len(refills) < targets(sizer, now=now).get("app", 0)
        refills += [now + 3] * is_hit
        hits += [is_hit] * (now > 60)
        sizer.count_create("ann", "app", now)
    assert sum(hits) / len(hits) >= 0.9


def test_a_burst_gets_no_pool_and_does_not_swell_one():
    sizer = sizer_after([("ann", "steady", 1)])
    for kind in ("steady", "burst"):
        for number in range(1000):
            sizer.count_create("ann", kind, 54 + number / 500)
    assert targets(sizer) == {"steady": 2}


def test_a_pool_shrinks_with_its_stream_and_ends_with_it():
    sizer = sizer_after([("ann", "app", 5)])
    assert targets(sizer) == {"app": 6}
    for now in range(60, 200, 10):
        sizer.count_create("ann", "app", now)
    assert targets(sizer, now=200) == {"app": 2}
    assert targets(sizer, now=320) == {}


@pytest.mark.parametrize(
    ("bounds", "room", "expected"),
    [
        ({}, 100, {"app": 8}),
        ({}, 3, {"app": 3}),
        ({"max_size": 0}, 100, {}),
        ({"max_memory_mib": 1024}, 100, {"app": 2}),
    ],
)
def test_the_bounds_and_the_room_hold(bounds, room, expected):
    assert targets(sizer_after([("ann", "app", 50)], **bounds), room=room) == expected


def test_a_set_size_stands_whatever_the_demand():
    sizer = sizer_after([("ann", "small", 7), ("ann", "off", 7), ("ann", "evicted", 7)])
    assert targets(sizer, {"small": 1, "off": 0, "unused": 30}) == {"small": 1, "unused": 30}


def test_many_templates_or_a_large_set_pool_do_not_crowd_out_another_tenant():
    greedy = [("ann", f"app{number}", 20) for number in range(20)]
    sizer = sizer_after([*greedy, ("bob", "mine", 20)])
    assert (found := targets(sizer))["mine"] == 8
    assert sum(found.values()) == 16
    assert targets(sizer, {"huge": 100}, room=12)["mine"] == 4


def test_shares_count_memory_and_not_clones():
    sizer = sizer_after([(ALL_TENANTS, DOCKER, 20), ("ann", "app", 20)])
    assert targets(sizer) == {DOCKER: 2, "app": 8}
