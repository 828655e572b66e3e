"""port, link and forward."""

import re
import threading
from typing import Annotated

from cyclopts import App, Parameter, validators

from sandlot import Sandbox
from sandlot_cli.commands.batch import remove_named
from sandlot_cli.commands.options import Json, Reference
from sandlot_cli.commands.timers import parse_time
from sandlot_cli.errors import CliError
from sandlot_cli.interrupts import interrupt, on_interrupt
from sandlot_cli.output import age, print_json, show, time_left, warn

link = App(name="link", help="List or revoke the links to a sandbox's ports.")


def port(
    sandbox: Reference,
    port: Annotated[
        int, Parameter(help="The port.", validator=validators.Number(gte=1, lte=65535))
    ],
    /,
    *,
    public: Annotated[
        bool | None, Parameter(help="Open it to anyone, or close it again.", negative="--private")
    ] = None,
    ttl: Annotated[
        str, Parameter(help="How long a private port's link works.", metavar="TIME")
    ] = "1h",
    json: Json = False,
) -> None:
    if (ttl_s := parse_time("--ttl", ttl)) is None:
        raise CliError("a link expires; for an address that does not, use --public")
    box = Sandbox.get(sandbox)
    if public is not None:
        others = [each for each in box.info().public_ports if each != port]
        box.update(public_ports=others + [port] * public)
    info = box.port(port)
    address = info if info.public else box.link(port, ttl_s=ttl_s)
    if json:
        print_json(address)
    else:
        print(address.url)


@link.command(name="ls")
def list_links(sandbox: Reference, /, *, json: Json = False) -> None:
    """List the links that work, newest first."""
    found = Sandbox.get(sandbox).links()
    rows = [
        (e.id, str(e.port), e.key_id, age(e.created_at), time_left(e.expires_at)) for e in found
    ]
    show(found, json, ("ID", "PORT", "KEY", "CREATED", "EXPIRES"), rows)


@link.command(name="revoke")
def revoke_links(
    sandbox: Reference,
    /,
    *link_id: Annotated[str, Parameter(help="A link's id, as `ls` shows it.")],
) -> int:
    """End links, with their open connections."""
    return remove_named("link", link_id, Sandbox.get(sandbox).revoke_link)


def forward(
    sandbox: Reference,
    ports: Annotated[str, Parameter(help="PORT, or LOCAL:PORT. A LOCAL of 0 picks a free one.")],
    /,
    *,
    address: Annotated[str, Parameter(help="The local address to listen on.")] = "127.0.0.1",
) -> None:
    found = re.fullmatch(r"(?:([0-9]{1,5}):)?([1-9][0-9]{0,4})", ports)
    if found is None or max(int(found[1] or 0), int(found[2])) > 65535:
        raise CliError(f"write PORT or LOCAL:PORT, such as 15432:5432, not {ports!r}")
    box, port = Sandbox.get(sandbox), int(found[2])
    on_interrupt(interrupt)
    with box.forward(port, int(found[1] or port), address=address, on_error=warn) as forwarding:
        print(f"{address}:{forwarding.port} leads to port {port} of {sandbox}", flush=True)
        threading.Event().wait()
