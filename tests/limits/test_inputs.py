"""Limits on what a tenant stores, and those of the small listeners."""

import socket
import threading
from contextlib import ExitStack

import httpx
import pytest
from prometheus_client import MetricsHandler

from sandlot_shared.domain.template import decisions
from sandlot_shared.runtime import http_server
from sandlot_shared.store.config import secrets
from sandlot_shared.store.state import staging
from tests.support import DIRECT


async def create_with_headers(api, headers):
    rules = {"a.example": [{"transform": {"headers": headers}}]}
    body = {"templateID": "absent", "network": {"rules": rules}}
    answer = await api.http.post("/sandboxes", json=body)
    return answer.status_code, answer.json()["message"]


async def test_the_values_that_e2bs_rules_write_out_have_limits(api, monkeypatch):
    monkeypatch.setattr(secrets, "MAX_TRANSIENT_SECRETS", 2)
    many = {f"x-{number}": str(number) for number in range(1000)}
    assert await create_with_headers(api, many) == (400, "network.rules: set over 32 headers")
    assert (await create_with_headers(api, {"x": "x" * 40_000}))[0] == 400
    assert await api.backend.store.pool.fetchval("SELECT count(*) FROM secrets") == 0
    # A 404 is for the template, which is looked up afterwards.
    statuses = [(await create_with_headers(api, {"x": value}))[0] for value in "abca"]
    assert statuses == [404, 404, 429, 404]


async def test_a_template_has_only_so_many_versions(api, monkeypatch):
    """A queued build counts as the version that it will add."""
    monkeypatch.setattr(decisions, "MAX_VERSIONS", 2)
    for status in (202, 202, 429):
        answer = await api.http.post("/v1/templates/t/builds", json={"dockerfile": "FROM base"})
        assert answer.status_code == status, answer.text


async def test_tiny_uploads_count_against_the_staged_bytes(api, monkeypatch):
    monkeypatch.setattr(staging, "MAX_BYTES_OF_TENANT", 150 * 1024)
    answers = [await api.http.post("/v3/templates", json={"name": "t"}) for _ in range(3)]
    assert [each.status_code for each in answers] == [202, 202, 413]


@pytest.fixture
def address():
    with http_server.BoundedHttpServer(("127.0.0.1", 0), MetricsHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_address
        server.shutdown()


def test_a_small_listener_closes_a_silent_connection(address, monkeypatch):
    monkeypatch.setattr(http_server, "MAX_CONNECTION_AGE_S", 0.1)
    with socket.create_connection(address, timeout=120) as silent:
        assert silent.recv(1) == b""


def test_silent_connections_make_room_for_a_scrape(address, monkeypatch):
    monkeypatch.setattr(http_server, "MAX_CONNECTIONS", 4)
    monkeypatch.setattr(http_server, "MAX_CONNECTION_AGE_S", 3600)
    with ExitStack() as opened:
        silent = [opened.enter_context(socket.create_connection(address, 120)) for _ in range(10)]
        assert [each.recv(1) for each in silent[:6]] == [b""] * 6
        url = f"http://127.0.0.1:{address[1]}/metrics"
        assert "python_info" in httpx.get(url, timeout=120, **DIRECT).text
