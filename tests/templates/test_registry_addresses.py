"""Wherever a registry sends skopeo, the address is checked. All servers here are on loopback."""

import hashlib
import json
import socket
import ssl
from contextlib import ExitStack

import pytest

from sandlot_shared.domain.errors import Failed
from sandlot_shared.domain.images import parse_image
from sandlot_worker.builds import registry_proxy
from sandlot_worker.builds.puller import Puller, RegistryUnavailable
from tests.certificates import PrivateCa
from tests.templates.scripted_registry import error, serving

REFUSED = "is not public, and not in SANDLOT_PRIVATE_REGISTRIES"
CONFIG = b'{"architecture": "amd64", "os": "linux", "rootfs": {"type": "layers", "diff_ids": []}}'


def manifest(*layers):
    config = {
        "mediaType": "application/vnd.docker.container.image.v1+json",
        "digest": f"sha256:{hashlib.sha256(CONFIG).hexdigest()}",
        "size": len(CONFIG),
    }
    kind = "application/vnd.docker.distribution.manifest.v2+json"
    body = {"schemaVersion": 2, "mediaType": kind, "config": config, "layers": layers}
    return 200, {"Content-Type": kind}, json.dumps(body).encode()


def registry_that_sends_to(url, way):
    def answer(path):
        if way == "realm":
            return 401, {"WWW-Authenticate": f'Bearer realm="{url}/token",service="s"'}, b""
        if path.endswith("/v2/"):
            return 200, {}, b"{}"
        if way == "redirect":
            return 307, {"Location": f"{url}/moved"}, b""
        if "/manifests/" in path:
            kind = "application/vnd.docker.image.rootfs.foreign.diff.tar.gzip"
            layer = {"mediaType": kind, "digest": f"sha256:{'0' * 64}", "size": 1}
            return manifest(layer | {"urls": [f"{url}/layer"]})
        return (404, {}, b"") if path.endswith("0" * 64) else (200, {}, CONFIG)

    return answer


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """The names under .test lead to loopback, and nothing else resolves."""
    for name in ("http", "https", "no"):
        monkeypatch.delenv(f"{name}_proxy", raising=False)
        monkeypatch.delenv(f"{name}_proxy".upper(), raising=False)
    known = {"127.0.0.1": ["127.0.0.1"], "inner.test": ["127.0.0.1"], "front.test": ["127.0.0.1"]}

    async def resolve(host):
        if host not in known:
            raise socket.gaierror("no such name")
        return known[host]() if callable(known[host]) else known[host]

    monkeypatch.setattr(registry_proxy, "_resolve", resolve)
    return known


@pytest.mark.parametrize("host", ["127.0.0.1", "inner.test"])
@pytest.mark.parametrize("way", ["redirect", "realm", "layer"])
async def test_a_registry_cannot_send_the_worker_to_a_private_address(tmp_path, way, host):
    with ExitStack() as servers:
        inner = servers.enter_context(serving(lambda _: manifest()))
        answer = registry_that_sends_to(f"http://{host}:{inner.port}", way)
        registry = f"127.0.0.1:{servers.enter_context(serving(answer)).port}"
        puller = Puller(tmp_path, "amd64", [registry], lambda: None)
        # skopeo asks the registry for a layer whose URL fails, and reports only that second error.
        is_untold = (way, host) == ("layer", "127.0.0.1")
        with pytest.raises(Failed, match="404" if is_untold else f"{host}:{inner.port} {REFUSED}"):
            await puller.resolve(name := parse_image(f"{registry}/image"), None)
            await puller.disk_of_image(name, None, tmp_path / "disk", 64)
        assert inner.seen == []


async def test_a_redirect_to_a_listed_address_is_followed(tmp_path):
    with ExitStack() as servers:
        inner = f"inner.test:{servers.enter_context(serving(lambda _: manifest())).port}"
        answer = registry_that_sends_to(f"http://{inner}", "redirect")
        front = f"front.test:{servers.enter_context(serving(answer)).port}"
        puller = Puller(tmp_path, "amd64", [front, inner], lambda: None)
        digest = await puller.resolve(parse_image(f"{front}/image"), None)
    assert digest == f"sha256:{hashlib.sha256(manifest()[2]).hexdigest()}"


async def test_a_public_registry_needs_a_certificate_that_the_host_trusts(tmp_path, monkeypatch):
    monkeypatch.setattr(registry_proxy, "_is_public", lambda address: True)
    (authority := PrivateCa(tmp_path)).issue("front.test")
    authority.file.chmod(0o644)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(authority.cert_file, authority.key_file)
    with serving(lambda _: manifest(), tls=tls) as server:
        name = parse_image(f"front.test:{server.port}/image")
        puller = Puller(tmp_path, "amd64", [], lambda: None)
        with pytest.raises(Failed, match="unknown authority"):
            await puller.resolve(name, None)
        monkeypatch.setenv("SSL_CERT_FILE", str(authority.file))
        assert await puller.resolve(name, None)


async def test_a_name_that_resolves_differently_the_second_time(tmp_path, names, monkeypatch):
    monkeypatch.setattr(registry_proxy, "_is_public", lambda address: address == "127.0.0.2")
    with ExitStack() as servers:
        here = []
        moved = servers.enter_context(
            serving(lambda _: (307, {"Location": here[0]}, b""), "127.0.0.2")
        )
        here.append(url := f"http://fickle.test:{moved.port}")
        answers = iter([["127.0.0.2"], ["127.0.0.1"]])
        names["fickle.test"] = lambda: next(answers)
        front = servers.enter_context(serving(registry_that_sends_to(url, "redirect")))
        puller = Puller(tmp_path, "amd64", [f"front.test:{front.port}"], lambda: None)
        with pytest.raises(Failed, match=f"fickle.test:{moved.port} {REFUSED}"):
            await puller.resolve(parse_image(f"front.test:{front.port}/image"), None)
        assert moved.seen == ["/moved"]


async def test_the_operators_proxy_carries_what_passes_the_check(tmp_path, monkeypatch):
    with serving(registry_that_sends_to("http://inner.test:81", "redirect")) as proxy:
        monkeypatch.setenv("http_proxy", f"127.0.0.1:{proxy.port}")
        puller = Puller(tmp_path, "amd64", ["far.test"], lambda: None)
        with pytest.raises(Failed, match=f"inner.test:81 {REFUSED}"):
            await puller.resolve(parse_image("far.test/image"), None)
    assert proxy.seen == ["http://far.test/v2/", "http://far.test/v2/image/manifests/latest"]


ANSWERS = {
    "rate limit": (True, error(429, "TOOMANYREQUESTS", "You have reached your pull rate limit")),
    "bare rate limit": (True, (429, {"Retry-After": "0"}, b"slow down")),
    "failure": (True, (503, {}, b"<html>")),
    "wrong login": (False, error(401, "UNAUTHORIZED", "authentication required")),
    "no access": (False, error(403, "DENIED", "requested access to the resource is denied")),
    "gone": (False, error(404, "MANIFEST_UNKNOWN", "manifest unknown")),
    "gone in its own words": (False, error(404, "TAG_EXPIRED", "Tag 503 has expired")),
}


@pytest.mark.parametrize("host", ["127.0.0.1", "front.test"])
async def test_an_outage_is_told_from_a_refusal(tmp_path, host):
    async def is_outage():
        with pytest.raises(Failed) as failure:
            await puller.resolve(parse_image(f"{registry}/image-429:503"), None)
        return isinstance(failure.value, RegistryUnavailable)

    with serving(lambda path: (200, {}, b"{}") if path == "/v2/" else answer) as server:
        registry = f"{host}:{server.port}"
        puller = Puller(tmp_path, "amd64", [registry], lambda: None)
        for case in ANSWERS:
            expected, answer = ANSWERS[case]
            assert await is_outage() == expected, case
    assert await is_outage()
