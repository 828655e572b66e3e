"""Projects that cannot be built, and what their users are told."""

import pytest

from sandlot import ApiError, OperationFailedError, Sandbox
from tests.compose.test_project import write_project

SLOW = pytest.mark.soak_only
_ALONE = "image: '${IMAGE}', network_mode: none"
CASES = [
    pytest.param(
        f"{{{_ALONE}, command: [sh, -c, 'echo no $${{X:-}}config; sleep 1; exit 3']}}",
        ["starting the services: the service app exited with 3\n", "\nno config"],
        id="crash",
    ),
    pytest.param(
        f"{{{_ALONE}, healthcheck: {{test: 'echo sick; exit 1', interval: 1s, retries: 1}}}}",
        ["the service app is unhealthy\n", "Ready to accept connections", "exited with 1: sick"],
        id="unhealthy",
        marks=SLOW,
    ),
    pytest.param(
        f"{{{_ALONE}, restart: always, command: [sh, -c, 'echo again; exit 4']}}",
        ["the service app keeps restarting, and exits with 4\n", "again\nagain"],
        id="crash_loop",
        marks=SLOW,
    ),
    pytest.param(
        '{build: {dockerfile_inline: "FROM ${IMAGE}\\nRUN echo bro$$()ken; exit 5"}}',
        ["[app 2/2] RUN echo", "it exited with 5\n", "broken"],
        id="step",
        marks=SLOW,
    ),
    pytest.param(
        "{image: '${IMAGE}-missing'}", ["the image ", "manifest unknown"], id="image", marks=SLOW
    ),
    pytest.param("{imgae: x}", ["reading the Compose file: ", "imgae"], id="typo", marks=SLOW),
]


@pytest.mark.parametrize(("service", "expected"), CASES)
def test_a_failure_is_named_and_shows_its_output(client, redis, tmp_path, service, expected):
    files = {
        "compose.yaml": "services: {}",
        "compose.override.yaml": f"services: {{app: {service}}}",
    }
    with pytest.raises(OperationFailedError) as failure:
        client.templates.build(
            "bad", write_project(tmp_path, files), args={"IMAGE": redis}, ready_timeout_s=10
        )
    assert [each for each in expected if each not in failure.value.message] == [], failure.value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compose": "other.yaml"}, "there is no other.yaml in"),
        ({"compose": ".."}, "is outside"),
        ({"image": "base"}, "give one"),
        ({"target": "last"}, "target: goes with a dockerfile"),
        ({"memory_mib": 256}, "at least 512"),
    ],
)
def test_a_bad_request_is_refused_at_once(client, tmp_path, options, message):
    with pytest.raises(ApiError, match=message):
        client.templates.build("bad", write_project(tmp_path, {"compose.yml": ""}), **options)


def test_a_sandbox_without_a_project_says_so(client):
    with Sandbox.create(client=client) as box, pytest.raises(ApiError, match="no Compose project"):
        box.run("id", service="db")
