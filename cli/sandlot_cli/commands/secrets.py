"""secret, with its set, ls and rm."""

import getpass
import sys
from typing import Annotated

from cyclopts import App, Parameter

from sandlot import Client
from sandlot_cli.commands.batch import remove_named
from sandlot_cli.commands.options import Json
from sandlot_cli.errors import CliError
from sandlot_cli.output import age, print_json, show

SecretName = Annotated[str, Parameter(help="The secret's name.")]

secret = App(name="secret", help="Secrets that the egress gateway adds to requests.")


@secret.command(name="set")
def set_secret(name: SecretName, /, *, json: Json = False) -> None:
    """Store or rotate a secret. Its value is read from standard input, or asked for."""
    try:
        value = getpass.getpass("Value: ") if sys.stdin.isatty() else sys.stdin.read()
    except UnicodeDecodeError:
        raise CliError("a secret must be UTF-8 text") from None
    stored = Client.default().secrets.put(name, value.removeprefix("\ufeff"))
    if json:
        print_json(stored)
    else:
        print(stored.name)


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
