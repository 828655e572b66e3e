import pytest

from tests.stored.reading import (
    FIXTURES,
    event_types,
    losses,
    omitted_defaults,
    recorded,
    rows_of,
    versions,
)
from tests.stored.record import record

RECORD_ANOTHER = "record another fixture: see 'Stored data' in docs/testing.md"


def types_missing_from(*fixtures):
    rows = [row for e in fixtures for table in ("events", "activity") for row in rows_of(e, table)]
    return event_types().keys() - {row["type"] for row in rows}


def test_every_type_of_event_is_in_a_fixture():
    assert not types_missing_from(*FIXTURES), RECORD_ANOTHER


def test_the_present_format_versions_have_a_fixture():
    assert versions() in [recorded(each, "versions") for each in FIXTURES], RECORD_ANOTHER


def test_what_events_leave_out_keeps_its_meaning(stored):
    old, new = recorded(stored, "defaults"), omitted_defaults()
    if "CreateOptions" not in old:
        # One struct then held the options of every kind. Builds and copies have been migrated.
        shared = old.pop("Options")
        for name in ("Create", "Wake", "Rollback", "Snapshot", "Fork", "Network", ""):
            fields = shared.keys() & new[f"{name}Options"].keys()
            old[f"{name}Options"] = {field: shared[field] for field in fields}
    assert losses(old, new) == []


async def test_the_recorder_writes_every_type_and_rewrites_nothing(servers, tmp_path):
    url = servers.new_database()
    await record(tmp_path / "next", url)
    assert not types_missing_from(tmp_path / "next")
    with pytest.raises(FileExistsError):
        await record(tmp_path / "next", url)
