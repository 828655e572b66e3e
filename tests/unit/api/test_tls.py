"""The api's own TLS, on the event loop that the service uses."""

import asyncio
import functools
import os
import socket
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import pytest
import uvloop
from cryptography.hazmat.primitives import serialization

from sandlot_api.http import server, tls
from sandlot_cli.stack import api_certificate
from sandlot_cli.stack.state.runtime import TlsFiles
from sandlot_shared.runtime.settings import SettingsError
from tests.certificates import PrivateCa
from tests.support import run_in_thread

GET = b"GET / HTTP/1.1\r\nHost: api\r\n"


@pytest.fixture
def ca(tmp_path):
    made = PrivateCa(tmp_path)
    made.first = made.issue("127.0.0.1")
    return made


def on_uvloop(test):
    @functools.wraps(test)
    def run(**fixtures):
        run_in_thread(asyncio.to_thread(uvloop.run, asyncio.wait_for(test(**fixtures), 120)))

    return run


async def says_its_scheme(scope, _receive, send):
    await send(
        {
            "type": "http.response.start",
            "status": 200,
            "headers": [(b"x", scope["scheme"].encode())],
        }
    )
    await send({"type": "http.response.body"})


@asynccontextmanager
async def serving(ca):
    """Gives a function that opens a connection."""
    listener = socket.create_server(("127.0.0.1", 0))
    address, certificate = listener.getsockname(), tls.Certificate(ca.cert_file, ca.key_file)
    task = asyncio.create_task(server.serve(says_its_scheme, listener, certificate))
    async with AsyncExitStack() as opened:

        async def connect(secure=True):
            streams = await asyncio.open_connection(*address, ssl=ca.context if secure else None)
            opened.callback(streams[1].transport.abort)
            return streams

        try:
            yield connect
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task


async def head_of(streams, request=GET + b"\r\n"):
    streams[1].write(request)
    head = await streams[0].readuntil(b"\r\n\r\n")
    if b"chunked" in head:
        await streams[0].readuntil(b"\r\n\r\n")
    return head


async def is_closed(streams):
    with suppress(ConnectionError):
        await streams[0].read()
    return True


@on_uvloop
async def test_the_limits_hold_before_and_after_the_handshake(ca, monkeypatch):
    monkeypatch.setattr(server, "_MAX_CONNECTIONS", 5)
    monkeypatch.setattr(server, "HEAD_TIMEOUT_S", 3600)
    async with serving(ca) as connect:
        silent = [await connect(secure=False) for _ in range(20)]
        assert all([await is_closed(each) for each in silent[:15]])
        assert b"x: https" in await head_of(await connect())
        assert b" 431 " in await head_of(await connect(), GET + b"X: " + b"x" * 2**16)
        (plain := await connect(secure=False))[1].write(GET + b"\r\n")
        assert await is_closed(plain)
        monkeypatch.setattr(server, "HEAD_TIMEOUT_S", 0.1)
        (slow := await connect(secure=False))[1].write(b"\x16\x03\x01")
        assert await is_closed(slow)


@on_uvloop
async def test_a_renewal_is_served_unless_it_is_bad_and_connections_stay(ca, monkeypatch):
    monkeypatch.setattr(tls, "RELOAD_EVERY_S", 0.01)
    warned = asyncio.Event()
    monkeypatch.setattr(tls.log, "warning", lambda *_, **__: warned.set())
    async with serving(ca) as connect:

        async def served():
            return (await connect())[1].get_extra_info("ssl_object").getpeercert(True)

        earlier = await connect()
        ca.issue("127.0.0.1", days=-1)
        await warned.wait()
        assert await served() == ca.first
        renewed = ca.issue("127.0.0.1")
        while await served() != renewed:
            await asyncio.sleep(0.02)
        assert b" 200 " in await head_of(earlier)


def test_a_bad_file_is_named(ca, tmp_path):
    def refusal(certificate=ca.cert_file, key=ca.key_file, authority=None):
        with pytest.raises(SettingsError) as raised:
            api_certificate.check(TlsFiles(certificate, key, authority))
        return str(raised.value)

    locked = serialization.load_pem_private_key(ca.key_file.read_bytes(), None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"word"),
    )
    (tmp_path / "locked").write_bytes(locked)
    os.mkfifo(tmp_path / "pipe")
    assert "--tls-key" in refusal(key=None)
    assert "missing: No such file" in refusal(key=tmp_path / "missing")
    assert "Is a directory" in refusal(tmp_path)
    assert "key.pem holds no certificate" in refusal(ca.key_file)
    assert "pipe holds no certificate" in refusal(authority=tmp_path / "pipe")
    assert "cert.pem holds no private key" in refusal(key=ca.cert_file)
    assert "has a passphrase" in refusal(key=tmp_path / "locked")
    assert "is not the key of the first certificate" in refusal(ca.file)
    ca.issue("127.0.0.1", days=-1)
    assert "is valid only from" in refusal()


@pytest.mark.parametrize(
    ("hosts", "chosen"),
    [
        (["api.test", "127.0.0.1"], "127.0.0.1"),
        (["api.test", "localhost"], "localhost"),
        (["*.ports.test", "api.test"], "api.test"),
    ],
)
def test_the_local_url_has_a_host_of_the_certificate(ca, hosts, chosen):
    ca.issue(*hosts)
    files = TlsFiles(ca.cert_file, ca.key_file, None)
    assert api_certificate.host_in_url(files, "127.0.0.1") == chosen
