"""secret, with its set, ls and rm."""

import getpass
import sys
from typing import Annotated

from cyclopts import App, Parameter

from sandlot import Client
from sandlot_cli.commands.batch import remove_named
from sandlot_cli.commands.options import Json
from sandlot_cli.errors import SECRET_USAGE, CliError
from sandlot_cli.output import age, print_json, show
from sandlot_shared.protocol import wire

_MOST_READ_BYTES = 8 * wire.MAX_SECRET_CHARACTERS

SecretName = Annotated[str, Parameter(help="The secret's name.")]

secret = App(name="secret", help="Secrets that the egress gateway adds to requests.")


@secret.command(name="set")
def set_secret(name: SecretName, /, *, json: Json = False) -> None:
    """Store or rotate a secret. Its value is read from standard input, or asked for."""
    if "=" in name:
        raise CliError(SECRET_USAGE)
    stored = Client.default().secrets.put(name, _read_value())
    if json:
        print_json(stored)
    else:
        print(stored.name)


def _read_value() -> str:
    try:
        if sys.stdin.isatty():
            return getpass.getpass("Value: ")
        if len(data := sys.stdin.buffer.read(_MOST_READ_BYTES)) == _MOST_READ_BYTES:
            raise CliError(f"a secret has at most {wire.MAX_SECRET_CHARACTERS} characters")
        if "\0" not in (value := data.decode("utf-8-sig")):
            return value
    except UnicodeDecodeError:
        pass
    raise CliError("a secret must be UTF-8 text; if it is in Latin-1 or UTF-16, convert it first")


@secret.command(name="ls")
def list_secrets(*, json: Json = False) -> None:
    """List the secrets, without their values."""
    found = Client.default().secrets.list()
    rows = [(each.name, str(each.version), age(each.updated_at)) for each in found]
    show(found, json, ("NAME", "VERSION", "UPDATED"), rows)


@secret.command(name="rm")
def remove_secrets(*name: SecretName) -> int:
    """Delete secrets. Requests that would have carried one are refused."""
    return remove_named("secret", name, lambda each: Client.default().secrets.delete(each))
