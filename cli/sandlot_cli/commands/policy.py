"""The options that make up a network policy, and the hint after a denial."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from cyclopts import Parameter

from sandlot import Denial
from sandlot_cli.commands.options import repeated
from sandlot_cli.errors import CliError
from sandlot_cli.output import warn
from sandlot_shared.protocol.wire import Injection, NetworkMode

_INJECT_FORM = "host=HOST,secret=NAME[,header=NAME][,prefix=TEXT][,basic_user=USER]"


@Parameter(name="*", group="Network")
@dataclass(frozen=True, kw_only=True)
class Policy:
    network: Annotated[
        NetworkMode | None, Parameter(help="By default allowlist with --allow, and else none.")
    ] = None
    allow: Annotated[
        tuple[str, ...], repeated("A host, *.suffix, address, range or @list.", "HOST[:PORT]")
    ] = ()
    deny: Annotated[tuple[str, ...], repeated("Wins over all that allows.", "HOST[:PORT]")] = ()
    passthrough: Annotated[
        tuple[str, ...], repeated("Allow it, and leave its TLS unopened.", "HOST[:PORT]")
    ] = ()
    inject: Annotated[
        tuple[str, ...], repeated(f"Add a secret to HTTPS requests: {_INJECT_FORM}.", "RULE")
    ] = ()

    def body(self, *, adding: bool = False) -> dict[str, Any] | None:
        """The policy as the API takes it, or None if no option was given."""
        if self.deny and not (adding or self.network or self.allow or self.passthrough):
            raise CliError("--deny goes with --allow or --network public")
        fields = {
            "mode": self.network,
            "allow": _entries(self.allow),
            "deny": _entries(self.deny),
            "passthrough": _entries(self.passthrough),
            "inject": [_injection(rule) for rule in self.inject],
        }
        return {name: value for name, value in fields.items() if value} or None


NO_POLICY = Policy()


def explain_denials(denied: Sequence[Denial], remedy: str) -> None:
    """Prints what was denied and how to allow it. The options replace `{}` in `remedy`."""
    for denial in denied:
        place = denial.host if denial.port is None else f"{denial.host}:{denial.port}"
        warn(f"denied {place}: {denial.rule}")
    if entries := dict.fromkeys(denial.allow for denial in denied if denial.allow):
        if any(denial.allow and denial.port is None for denial in denied):
            warn("a host's name alone means the ports 80 and 443; for another, write HOST:PORT")
        warn(remedy.replace("{}", " ".join(f"--allow {shlex.quote(each)}" for each in entries)))


def _entries(given: Sequence[str]) -> list[str]:
    return [entry for each in given for entry in each.split(",")]


def _injection(rule: str) -> dict[str, str]:
    parts = [part.partition("=") for part in rule.split(",")]
    fields = {name.strip().replace("-", "_"): value for name, _, value in parts}
    known = {"host", "secret"} <= fields.keys() <= set(Injection.__struct_fields__)
    if not (known and all(equals for _, equals, _ in parts)):
        raise CliError(f"--inject takes {_INJECT_FORM}")
    return fields
