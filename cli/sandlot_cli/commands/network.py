"""network: a sandbox's policy."""

from typing import Annotated

from sandlot import Sandbox
from sandlot_cli.commands.options import Json, Reference, flag
from sandlot_cli.commands.policy import NO_POLICY, Policy
from sandlot_cli.errors import CliError
from sandlot_cli.output import print_fields, print_json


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
