"""Credentials, as a real nats-server judges them."""

import asyncio

import nats
import pytest

from sandlot_shared.bus.accounts import InvalidSeedError, issue_credentials, new_account_seed
from sandlot_shared.bus.subjects import Permissions

EVERYTHING = Permissions(publish=[">"], subscribe=[">"])


async def connect(servers, credentials):
    errors = asyncio.Queue()
    client = await nats.connect(
        servers.nats_url, user_credentials=credentials, error_cb=errors.put, allow_reconnect=False
    )
    return client, errors


async def refusal(errors):
    return str(await asyncio.wait_for(errors.get(), 30)).lower()


async def test_the_account_has_jetstream(servers):
    client, _ = await connect(servers, servers.credentials(EVERYTHING))
    streams = client.jetstream()
    await streams.add_stream(name="accounts", subjects=["accounts.kept"])
    await streams.publish("accounts.kept", b"hello")
    assert (await streams.get_msg("accounts", 1)).data == b"hello"
    await client.close()


async def test_an_empty_list_allows_nothing(servers):
    nothing = Permissions(publish=[], subscribe=[])
    client, errors = await connect(servers, servers.credentials(nothing))
    await client.publish("accounts.any")
    assert "permissions violation for publish" in await refusal(errors)
    await client.subscribe("accounts.any")
    assert "permissions violation for subscription" in await refusal(errors)
    await client.close()


async def test_strangers_are_refused(servers, tmp_path):
    foreign = tmp_path / "foreign.creds"
    foreign.write_text(issue_credentials(new_account_seed(), "stranger", EVERYTHING))
    for credentials in (None, str(foreign)):
        # The server hangs up as it refuses, and the reset can overtake its reason.
        with pytest.raises((nats.errors.Error, OSError), match=r"Authorization Violation|reset"):
            await connect(servers, credentials)


@pytest.mark.parametrize("seed", ["", "not a seed", "SU" + "A" * 56])
def test_only_an_account_seed_issues_credentials(seed):
    with pytest.raises(InvalidSeedError):
        issue_credentials(seed, "user", EVERYTHING)
