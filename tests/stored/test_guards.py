from typing import get_args

import pytest

from sandlot_shared.events import Activity, Event
from tests.stored.reading import FIXTURES, losses, omitted_defaults, recorded, rows_of, versions
from tests.stored.record import record

RECORD_ANOTHER = "record another fixture: see 'Stored data' in docs/testing.md"


def types_missing_from(*fixtures):
    rows = [row for e in fixtures for table in ("events", "activity") for row in rows_of(e, table)]
    known = {kind.__struct_config__.tag for kind in get_args(Event | Activity)}
    return known - {row["type"] for row in rows}


def test_every_type_of_event_is_in_a_fixture():
    assert not types_missing_from(*FIXTURES), RECORD_ANOTHER


def test_the_present_format_versions_have_a_fixture():
    assert versions() in [recorded(each, "versions") for each in FIXTURES], RECORD_ANOTHER


def test_what_events_leave_out_keeps_its_meaning(stored):
    assert losses(recorded(stored, "defaults"), omitted_defaults()) == []


async def test_the_recorder_writes_every_type_and_rewrites_nothing(servers, tmp_path):
    url = servers.new_database()
    await record(tmp_path / "next", url)
    assert not types_missing_from(tmp_path / "next")
    with pytest.raises(FileExistsError):
        await record(tmp_path / "next", url)
