"""Only a stack that nobody else reaches falls back on an emulated CPU by itself."""

import pytest

from sandlot_cli.stack.configuration import configure


@pytest.mark.parametrize(
    ("listen", "environ", "allowed"),
    [
        (None, {}, True),
        ("[::1]:7900", {}, True),
        ("localhost:7900", {"SANDLOT_NATS_URL": "nats://127.0.0.1:4222"}, True),
        ("0.0.0.0:7900", {}, False),
        ("sandlot.example:7900", {}, False),
        (None, {"SANDLOT_WORKER_LISTEN": "[::]:7901"}, False),
        (None, {"SANDLOT_NATS_URL": "tls://nats.example:4222"}, False),
        ("0.0.0.0:7900", {"SANDLOT_ALLOW_EMULATION": "true"}, True),
        (None, {"SANDLOT_ALLOW_EMULATION": "false"}, False),
    ],
)
def test_up_allows_it_on_loopback_or_when_asked(tmp_path, listen, environ, allowed):
    assert configure(tmp_path, listen, environ=environ).host.allow_emulation is allowed
