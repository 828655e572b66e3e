"""Usage in a period before the upgrade, against the figures of the release that recorded it."""

from datetime import datetime, timedelta

import pytest

from sandlot_shared.store.log import usage
from tests.stored.reading import BUILDERS, FIXTURES, rows_of

# Byte-seconds from the first event to the last, the bytes kept after that, and how many of the
# sandboxes that counted were not builds or copies. All are from the earlier release's own sums.
EXPECTED = {
    "v1": (708.315, 10_000, 3),
    "v2": (465.923, 10_000, 3),
    "builders": (2154.36, 26_000, 6),
}


@pytest.fixture(
    params=[e for e in (*FIXTURES, BUILDERS) if e.name in EXPECTED], ids=lambda path: path.name
)
def stored(request):
    return request.param


async def test_storage_and_sandboxes_come_to_the_same_figures(store, stored, monkeypatch):
    # The fixtures are so small that a report would round them to nothing.
    monkeypatch.setattr(usage, "round", lambda value, _: value, raising=False)
    rows = rows_of(stored, "events")
    first, *_, last = sorted(datetime.fromisoformat(row["at"]) for row in rows)

    async def sums(since, until):
        tenant_ids = {row["tenant_id"] for row in rows}
        reports = [await usage.usage_of(store, each, since, until) for each in tenant_ids]
        byte_seconds = sum(each.storage_gib_seconds for each in reports) * 2**30
        return byte_seconds, sum(each.sandboxes for each in reports)

    byte_seconds, sandboxes = await sums(first, last)
    kept_bytes, _ = await sums(last + timedelta(seconds=1), last + timedelta(seconds=2))
    assert (byte_seconds, kept_bytes, sandboxes) == pytest.approx(EXPECTED[stored.name])
