from datetime import UTC, datetime, timedelta

import pytest

from sandlot import CloudEvent
from sandlot_cli.commands.events import EventPrinter
from sandlot_cli.event_summaries import SUMMARIES, Summarizer
from sandlot_cli.output import describe
from sandlot_shared.protocol.subscriptions import TYPES
from tests.stored.reading import FIXTURES, rows_of

NO_CHILD = {"sandbox_ids": [], "errors": [{"message": "full"}]}
FAILURE = {"cause": "build_failed", "message": "step 2 exited with 1\nits output"}


def event(type, data, after_s=0, **attributes):
    time = datetime(2027, 1, 1, tzinfo=UTC) + timedelta(seconds=after_s)
    fixed = {"id": "1", "source": "", "subject": "sb1", "dataschema": "", "cursor": ""}
    return CloudEvent(type=type, data=data, time=time, **fixed, **attributes)


def test_every_type_has_a_summary():
    assert SUMMARIES.keys() == {name for name in TYPES if not name.startswith("operation.")}


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_no_stored_event_is_shown_as_raw_fields(fixture):
    summarizer = Summarizer()
    for row in rows_of(fixture, "events") + rows_of(fixture, "activity"):
        summary = summarizer.summarize(event(row["type"], row["data"], operationid="op1"))
        assert summary not in ("", describe(row["data"])), row


@pytest.mark.parametrize(
    ("kind", "end", "data", "after_s", "summary"),
    [
        (
            *("suspend", "succeeded", {"result": {"stored_bytes": 3_775_000}}, 0.31),
            "suspended in 0.3 s, 3.6 MiB stored",
        ),
        (
            *("create", "succeeded", {"result": {"source": "warm_pool"}}, 0.021),
            "created in 21 ms, from a warm pool",
        ),
        (
            *(
                "fork",
                "succeeded",
                {"result": {"sandbox_ids": [], "errors": [{"message": "full"}]}},
            ),
            *(60, "forked in 1 min 0 s, 0 running, 1 failed: full"),
        ),
        (
            *("build", "failed", {"failure": FAILURE}, 3725),
            "build failed after 1 h 2 min: step 2 exited with 1 … (build_failed)",
        ),
    ],
)
def test_an_end_is_told_with_its_request(kind, end, data, after_s, summary):
    summarizer = Summarizer()
    summarizer.summarize(event("operation.requested", {"kind": kind}, operationid="op1"))
    summarizer.summarize(event("operation.requested", {"kind": "delete"}, 0.01, operationid="op2"))
    ended = event(f"operation.{end}", data, after_s, operationid="op1")
    assert summarizer.summarize(ended) == summary
    assert summarizer.summarize(ended).startswith(f"op1 {end}")


def test_an_unknown_type_shows_its_fields():
    assert Summarizer().summarize(event("future.thing", {"a": 1})) == "a=1"


def test_a_log_gets_a_line_for_each_of_its_own_and_no_control_code(capsys):
    log = event("build.output", {"text": "{one}\n\x1b[2Jtwo\n"}, operationid="op1", actor="ky1")
    EventPrinter(json=False).print(log)
    lines = [line.split()[2:] for line in capsys.readouterr().out.splitlines()]
    assert lines == [["build.output", "{one}"], ["build.output", r"\x1b[2Jtwo"]]
