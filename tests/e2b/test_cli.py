"""E2B's own CLI, unmodified, and the logs that it shows."""

import json
from datetime import datetime

import pytest

from scripts.e2b_clients import cli_script
from scripts.tools import ensure_tool
from tests.stacks import eventually


@pytest.fixture(scope="module")
def e2b(run):
    def run_cli(*arguments, **more):
        return run(ensure_tool("node"), cli_script(), *arguments, NO_UPDATE_NOTIFIER="1", **more)

    return run_cli


@pytest.fixture
def recording(stack):
    stack.cli("admin", "tenant", "defaults", "default", "--record")
    yield
    stack.cli("admin", "tenant", "defaults", "default", "--no-record")


def logs(http, box, key=None, **query):
    headers = {"X-API-Key": key} if key else {}
    answer = http.get(f"/sandboxes/{box}/logs", params=query, headers=headers)
    assert answer.status_code == 200, answer.text
    return answer.json()["logEntries"]


def test_templates_are_listed_and_logs_outlast_their_sandbox(e2b, recording, api, http):
    box = e2b("sandbox", "create", "--detach").strip()
    script = 'echo said-ü; echo oops >&2; [ -n "$TOKEN" ]'
    assert e2b("sandbox", "exec", "-e", "TOKEN=hidden-value", box, script) == "said-ü\n"
    assert http.post(f"/sandboxes/{box}/snapshots", json={"name": "listed"}).status_code == 201
    (row,) = [line for line in e2b("template", "list").splitlines() if " listed " in line]
    assert "Private" in row and " 512 " in row
    api.do("delete", box)

    (entry,) = api.get(f"/v1/sandboxes/{box}/commands").json()["items"]
    assert (entry["argv"][-1], entry["stdout"], entry["exit_code"]) == (script, "said-ü\n", 0)
    printed = e2b("sandbox", "logs", "--format", "json", box)
    lines = [json.loads(line) for line in printed.splitlines() if line]
    assert [(each["message"], each.get("data")) for each in lines] == [
        ("sandbox.created", None),
        ("command.started", None),
        ("command.stdout", "said-ü\n"),
        ("command.stderr", "oops\n"),
        ("command.exited", None),
        ("sandbox.deleted", None),
    ]
    assert lines[1]["command"] == entry["line"] and "hidden-value" not in printed + str(entry)

    # As `--follow` does, go on from the millisecond after the last entry.
    paged, start = [], 0
    while page := logs(http, box, start=start, limit=1):
        paged += page
        start = round(datetime.fromisoformat(page[-1]["timestamp"]).timestamp() * 1000) + 1
    assert paged == logs(http, box)

    reader = api.post("/v1/keys", json={"label": "reader", "scopes": ["read"]}).json()["key"]

    @eventually
    def a_read_key_sees_only_the_history():
        seen = logs(http, box, reader)
        assert {"command.started", "command.exited"} <= {each["message"] for each in seen}
        assert "said" not in str(seen) and "oops" not in str(seen)

    a_read_key_sees_only_the_history()


@pytest.mark.soak_only
def test_its_other_commands(e2b, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM e2bdev/base\nRUN echo built > /note\n")
    e2b(
        "template", "create", "of-cli", "--path", tmp_path, "--cpu-count", "1", "--memory-mb", "512"
    )
    box = e2b("sandbox", "create", "--detach", "of-cli").strip()
    assert e2b("sandbox", "exec", box, "cat /note") == "built\n"
    assert box in e2b("sandbox", "list") and "of-cli" in e2b("sandbox", "info", box)
    assert "CPU" in e2b("sandbox", "metrics", box)
    e2b("sandbox", "snapshot", "create", box)
    assert "sn" in e2b("sandbox", "snapshot", "list", box)
    e2b("sandbox", "pause", box)
    assert box in e2b("sandbox", "list", "--state", "paused")
    e2b("sandbox", "resume", box)
    e2b("sandbox", "kill", box)
    shown = e2b("sandbox", "logs", "--follow", box)
    assert "program" in shown and "sandbox.suspended" in shown and "cat /note" not in shown
    e2b("template", "delete", "--yes", "of-cli")
    assert "of-cli" not in e2b("template", "list", "--format", "json")
