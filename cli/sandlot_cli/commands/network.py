"""network, and secret with its set, ls and rm."""

import getpass
import sys
from typing import Annotated

from cyclopts import App, Parameter

from sandlot import Client, Sandbox
from sandlot_cli.commands.batch import remove_named
from sandlot_cli.commands.options import Json, Reference, flag
from sandlot_cli.commands.policy import NO_POLICY, Policy
from sandlot_cli.errors import CliError
from sandlot_cli.output import age, print_fields, print_json, show

SecretName = Annotated[str, Parameter(help="The secret's name.")]

secret = App(name="secret", help="Secrets that the egress gateway adds to requests.")


def network(
    sandbox: Reference,
    /,
    *,
    policy: Policy = NO_POLICY,
    add: Annotated[bool, flag("Add to the present policy, in place of replacing it.")] = False,
    json: Json = False,
) -> None:
    box = Sandbox.get(sandbox)
    if add and policy == NO_POLICY:
        raise CliError("name something to add, such as --allow HOST")
    present = box.info().network if add else {}
    if body := policy.body(adding=add):
        if present.get("mode") == "none":
            present = {name: value for name, value in present.items() if name != "mode"}
        lists = {name: present.get(name, []) + body[name] for name in body if name != "mode"}
        box.set_network(present | body | lists)
    (print_json if json else print_fields)(box.info().network)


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
