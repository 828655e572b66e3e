"""`sandlot key`."""

from datetime import UTC, datetime
from typing import Annotated

from cyclopts import App, Parameter

from sandlot import Client, KeyInfo
from sandlot_cli.commands.batch import remove_named
from sandlot_cli.commands.options import Json, flag
from sandlot_cli.commands.timers import parse_time
from sandlot_cli.errors import CliError
from sandlot_cli.output import age, print_fields, print_json, show, time_left
from sandlot_shared.protocol.wire import KeyScope

app = App(name="key", help="Make, list or revoke your tenant's API keys.")


@app.command
def create(
    label: Annotated[str, Parameter(help="Who or what it is for.")] = "",
    /,
    *,
    scope: Annotated[KeyScope, Parameter(help="Each includes those before it.")] = "use",
    expires_in: Annotated[
        str, Parameter(help="How long it works, such as 12h or 30d.", metavar="TIME")
    ] = "off",
    json: Json = False,
) -> None:
    """Print a new key. It cannot be shown again."""
    expires_in_s = parse_time("--expires-in", expires_in)
    made = Client.default().keys.create(label, scopes=[scope], expires_in_s=expires_in_s)
    if json:
        print_json(made)
    else:
        print(made.key)


@app.command(name="ls")
def list_keys(
    *, all: Annotated[bool, flag("Also revoked and expired ones.")] = False, json: Json = False
) -> None:
    """List the keys, newest first."""
    found = Client.default().keys.list(include_inactive=all)
    heading = ("ID", "LABEL", "SCOPES", "STATE", "CREATED", "BY", "EXPIRES", "LAST USED")
    show(found, json, heading, [_row(each) for each in found])


@app.command
def revoke(
    *key_id: Annotated[str, Parameter(help="A key's id, as `ls` shows it.")],
    cascade: Annotated[bool, flag("Also the keys that it made, and theirs.")] = False,
) -> int:
    """End keys, with their open streams, links, tokens and webhooks."""
    # An error would print the text, which may be a key itself.
    if not all(each.startswith("ky") for each in key_id):
        raise CliError("give a key's id, as `sandlot key ls` shows it, and not the key")
    keys = Client.default().keys
    return remove_named("key", key_id, lambda each: keys.revoke(each, cascade=cascade))


@app.command
def whoami(*, json: Json = False) -> None:
    """Show the tenant and the scopes of the key in use."""
    (print_json if json else print_fields)(Client.default().keys.whoami())


def _row(key: KeyInfo) -> tuple[str, ...]:
    expiry = "never"
    if key.expires_at:
        expiry = (time_left if key.expires_at > datetime.now(UTC) else age)(key.expires_at)
    return (
        *(key.id, key.label, ",".join(key.scopes), key.state, age(key.created_at)),
        key.created_by or "operator",
        expiry,
        age(key.last_used_at) if key.last_used_at else "never",
    )
