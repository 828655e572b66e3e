"""`sandlot up --tls-cert --tls-key`, with a private CA."""

import json
import socket
from urllib.parse import urlsplit

import httpx
import pytest

from sandlot import Client, Sandbox, SandlotError
from tests.certificates import PrivateCa
from tests.prebuilt import use_prebuilt_data
from tests.stacks import Stack, eventually, settings_on

HOSTS = ("localhost", "*.ports.test")


def test_a_stack_serves_tls_and_follows_a_renewal(servers, monkeypatch):
    with Stack(**settings_on(servers), ports_domain="ports.test") as stack:
        (ca := PrivateCa(stack.folder)).issue(*HOSTS)
        refusal = stack.cli(
            "up", "--data-dir", stack.data_dir, "--tls-cert", "cert.pem", check=False
        )
        assert "--tls-key" in refusal.stderr and not stack.data_dir.exists()

        use_prebuilt_data(stack)
        started = stack.up("--tls-cert", "cert.pem", "--tls-key", "key.pem")
        assert stack.url.startswith("https://localhost:") and "cannot use" not in started.stderr
        address = "127.0.0.1", urlsplit(stack.url).port
        with pytest.raises(SandlotError, match="CERTIFICATE_VERIFY_FAILED"):
            Client(stack.url, stack.api_key, retry_s=0).secrets.list()

        monkeypatch.setenv("SANDLOT_CA_FILE", str(ca.file))
        with stack.client() as client:
            box = Sandbox.create(client=client)
            box.run("echo kept > note", check=True)
            box.start("python3 -m http.server 8000")
            api = stack.pid("api")
            renewed = ca.issue(*HOSTS)

            @eventually
            def is_renewed():
                with ca.context.wrap_socket(
                    socket.create_connection(address), server_hostname="localhost"
                ) as connection:
                    assert connection.getpeercert(True) == renewed

            is_renewed()
            assert stack.pid("api") == api
            assert stack.cli("exec", box.id, "--", "cat", "note").stdout == "kept\n"

            link = urlsplit(box.link(8000).url)
            assert link.scheme == "https"
            origin = "https://{}:{}".format(*address)

            @eventually
            def is_served(url, **options):
                with httpx.Client(verify=ca.context, trust_env=False, timeout=60) as http:
                    assert http.get(f"{url}/note", **options).text == "kept\n"

            name = {"sni_hostname": link.hostname}
            is_served(origin, headers={"Host": link.netloc}, extensions=name)
            with box.forward(8000) as forwarding:
                is_served(f"http://127.0.0.1:{forwarding.port}")

        variables = json.loads(stack.cli("env", "--json").stdout)
        assert variables["E2B_API_URL"] == stack.url
        with open(variables["SANDLOT_CA_FILE"]) as trusted:
            assert "PRIVATE" not in trusted.read()
