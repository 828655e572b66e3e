"""E2B's own SDKs, unmodified. What they assert is in `programs/`."""

import json

import pytest

from scripts.e2b_clients import node_modules
from scripts.tools import ensure_tool
from tests.e2b.conftest import PROGRAMS
from tests.support import soak_only


def whole_history(api):
    events, cursor = [], None
    while page := api.history(**({"cursor": cursor} if cursor else {})):
        events, cursor = events + page, page[-1]["cursor"]
    return json.dumps(events)


@pytest.mark.parametrize("scenario", ["lifecycle", "inside"])
@pytest.mark.parametrize("flavor", ["sync", "async"])
@pytest.mark.parametrize("client", ["baseline", "newest"])
def test_python(run_python, client, flavor, scenario):
    run_python(client, "main_calls", scenario, flavor)


@pytest.mark.parametrize(("client", "flavor"), [("baseline", "sync"), soak_only("newest", "async")])
def test_a_build_is_a_native_template_and_keeps_values_out_of_the_log(
    run_python, api, client, flavor
):
    name, value = run_python(client, "main_calls", "templates", flavor).split()
    (version,) = api.get(f"/v1/templates/{name}").json()["versions"]
    assert version["tags"] == ["latest", "stable"]
    assert f"it's \\\"{value}" not in whole_history(api)


@pytest.mark.parametrize("client", ["newest", soak_only("baseline")])
def test_volumes(run_python, client):
    run_python(client, "volumes")


def test_javascript(run):
    run(ensure_tool("node"), PROGRAMS / "main_calls.mjs", NODE_MODULES=str(node_modules()))


@pytest.mark.parametrize(
    "scenario",
    ["forks_and_streams", "file_metadata", "ports_and_deadlines", "derived_templates", "refusals"],
)
def test_newer_calls(run_python, scenario):
    run_python("newest", "newer_calls", scenario)


@pytest.mark.parametrize("client", ["baseline", "middle", "newest"])
def test_a_sandbox_that_ends_says_so(run_python, client):
    run_python(client, "endings")


def test_pauses_and_snapshots_without_memory_store_none(run_python, api):
    box = run_python("newest", "newer_calls", "without_memory").strip()
    stored = api.history(sandbox_id=box, type="sandbox.stored")
    assert [each["data"]["layer"]["capture"]["memory"] for each in stored] == [False] * 4


def test_network_rules_go_through_the_gateway(run_python, internet, api):
    run_python("newest", "newer_calls", "network")
    _, headers = internet.saw("request")[-1]
    sent = {name.lower(): value for name, value in headers.items()}
    assert (sent["authorization"], sent["x-plain"]) == ("Bearer rotated-value", "written-value")
    history = whole_history(api)
    assert "egress.denied" in history
    assert "written-value" not in history and "rotated-value" not in history


def test_code_interpreter(run_python):
    run_python("newest", "interpreter")
