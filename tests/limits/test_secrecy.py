"""No refusal and no log line prints a value that may be secret."""

import asyncio
import json
import os
import subprocess
import sys
import traceback

import pytest

import sandlot
from sandlot_cli.commands.options import parse_env
from sandlot_cli.errors import CliError
from sandlot_cli.output import warn
from sandlot_shared.domain.errors import RequestError
from sandlot_shared.runtime.redaction import redact_urls
from sandlot_shared.runtime.settings import SettingsError
from sandlot_shared.store import open_store
from sandlot_shared.store.config import secrets, tenants

SECRET = "hunter2"


async def secret_set(api, *arguments, stdin=b""):
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "sandlot_cli", "secret", "set", *arguments),
        env=os.environ | {"SANDLOT_URL": api.url, "SANDLOT_API_KEY": api.key},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    said = (await child.communicate(stdin))[0].decode()
    return child.returncode, said


def printed(caught):
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("arguments", "stdin", "mentions"),
    [
        (["token"], f"{SECRET}ü".encode("latin-1"), "Latin-1"),
        (["token"], SECRET.encode("utf-16"), "UTF-16"),
        (["token"], SECRET.encode("utf-16-le"), "UTF-16"),
        (["token"], SECRET.encode() * 100_000, "8192 characters"),
        (["token", SECRET], b"", "standard input"),
        ([f"token={SECRET}"], b"", "standard input"),
    ],
    ids=["latin-1", "utf-16", "utf-16-le", "long", "argument", "pair"],
)
async def test_secret_set_refuses_without_the_value(api, arguments, stdin, mentions):
    code, said = await secret_set(api, *arguments, stdin=stdin)
    assert code and mentions in said and len(said.splitlines()) == 1
    assert SECRET not in said and "\\x00" not in said


async def test_secret_set_takes_a_file_from_windows(api):
    assert await secret_set(api, "token", stdin="\ufeffgrün\r\n".encode()) == (0, "token\n")
    store, key = api.backend.store, api.backend.encryption_key
    assert await secrets.values(store, key, api.tenant_id, ["token"]) == {"token": "grün"}


@pytest.mark.parametrize(
    ("options", "mentions"),
    [
        ({"env": {"TOKEN": f"{SECRET}\udcfc"}}, "env['TOKEN']"),
        ({"env": {f"TOKEN={SECRET}": ""}}, "TOKEN="),
        ({"env": {"TOKEN": f"{SECRET}\0"}}, "env"),
        ({"env": {"TOKEN": [SECRET]}}, "env"),
        ({"image": f"me:{SECRET}@registry.example/app"}, "***@registry.example/app"),
        ({"network": {"allow": [f"https://me:{SECRET}@a.example"]}}, "https://***@a.example"),
        ({"network": {"allow": [f"me:{SECRET}@a.example"]}}, "***@a.example"),
        (
            {
                "network": {
                    "allow": ["a.example"],
                    "inject": [{"host": "a.example", "secret": SECRET}],
                }
            },
            "inject[0].secret",
        ),
    ],
)
async def test_a_bad_create_names_the_place_and_not_the_value(api, options, mentions):
    async with sandlot.AsyncClient(api.url, api.key) as client:
        with pytest.raises(sandlot.InvalidRequestError) as caught:
            await sandlot.AsyncSandbox.create(client=client, wait=False, **options)
    assert mentions in str(caught.value) and SECRET not in printed(caught)


@pytest.mark.parametrize("password", [SECRET, f"{SECRET}/x", f"1/{SECRET}", f"{SECRET}#x"])
def test_the_sdk_quotes_no_password_of_its_url(password):
    with pytest.raises(sandlot.SandlotError) as caught:
        sandlot.Client(f"http://me:{password}@127.0.0.1:1", "key", retry_s=0).regions()
    assert SECRET not in printed(caught)


@pytest.mark.parametrize("password", [f"{SECRET}/x", f"{SECRET}#x", f"1?{SECRET}"])
async def test_a_database_url_that_cannot_be_parsed_is_not_quoted(password):
    with pytest.raises(SettingsError, match="percent-encoded") as caught:
        await open_store(f"postgresql://me:{password}@127.0.0.1:1/db", "local", patience_s=0)
    assert SECRET not in printed(caught)


async def test_a_registrys_password_in_place_of_its_name_is_not_quoted(api):
    body = {"image": "registry.example/app", "registry_user": "me", "registry_secret": SECRET}
    answer = await api.http.post("/v1/templates/t/builds", json=body)
    assert "registry_secret: there is no secret" in answer.text and SECRET not in answer.text


async def test_a_key_in_place_of_its_id_is_not_quoted(api):
    with pytest.raises(RequestError, match="give the id") as caught:
        await tenants.revoke_key(api.backend.store, api.key)
    assert api.key not in printed(caught)


def test_a_value_in_place_of_a_variables_name_is_not_quoted():
    with pytest.raises(CliError, match="write NAME=VALUE") as caught:
        parse_env([SECRET])
    assert SECRET not in printed(caught)


def test_the_commands_errors_hide_a_urls_credentials(capsys):
    warn(f"cannot reach nats://me:{SECRET}/@x@bus:4222 now")
    assert capsys.readouterr().err == "sandlot: cannot reach nats://***@bus:4222 now\n"
    image = "docker://registry.example/app@sha256:00"
    assert redact_urls(image) == image


def test_so_do_the_logs_with_their_tracebacks():
    program = """
import logging, sys, structlog
from sandlot_shared.runtime import telemetry
telemetry.configure_logs("info")
structlog.get_logger().error("ours", exc_info=OSError(sys.argv[1]))
logging.getLogger("library").error("theirs: %s", sys.argv[1])
"""
    command = [sys.executable, "-c", program, f"https://me:{SECRET}@collector"]
    ours, theirs = map(json.loads, subprocess.run(command, capture_output=True).stderr.splitlines())
    assert ours["exception"] == "OSError: https://***@collector"
    assert theirs["event"] == "theirs: https://***@collector"
