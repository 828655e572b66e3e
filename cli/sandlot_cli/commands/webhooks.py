"""`sandlot webhook`."""

from typing import Annotated

from cyclopts import App, Parameter

from sandlot import Client
from sandlot_cli.commands.batch import remove_named
from sandlot_cli.commands.options import (
    Actor,
    EventTypes,
    Json,
    Limit,
    MetadataFilter,
    flag,
    parse_metadata,
)
from sandlot_cli.errors import CliError
from sandlot_cli.output import age, print_json, show

Name = Annotated[str, Parameter(help="The webhook's name.")]

app = App(name="webhook", help="Have events sent to a URL; see and replay deliveries.")


@app.command(name="set")
def set_webhook(
    name: Name,
    url: str,
    /,
    *,
    type: EventTypes = (),
    sandbox: Annotated[str | None, Parameter(help="Only this sandbox's events.")] = None,
    actor: Actor = None,
    metadata: MetadataFilter = (),
    secret: Annotated[str | None, Parameter(help="Sign with this from now on.")] = None,
    json: Json = False,
) -> None:
    """Make or replace a webhook, and print the secret that verifies its requests."""
    labels, webhooks = parse_metadata(metadata), Client.default().webhooks
    made = webhooks.put(
        name, url, types=type, sandbox_id=sandbox, actor=actor, metadata=labels, secret=secret
    )
    if json:
        print_json(made)
    else:
        print(made.secret)


@app.command(name="ls")
def list_webhooks(*, json: Json = False) -> None:
    """List the webhooks."""
    found = Client.default().webhooks.list()
    rows = [(each.name, each.state, each.url, ",".join(each.types) or "all") for each in found]
    show(found, json, ("NAME", "STATE", "URL", "TYPES"), rows)


@app.command
def log(name: Name, /, *, limit: Limit = None, json: Json = False) -> None:
    """Show the attempts to deliver, newest first."""
    found = Client.default().webhooks.deliveries(name, limit=limit or 100)
    rows = [
        (age(e.at), e.event_id or "-", e.type or "-", str(e.attempt), e.error or str(e.status))
        for e in found
    ]
    show(found, json, ("WHEN", "EVENT", "TYPE", "ATTEMPT", "ANSWER"), rows)


@app.command
def replay(
    name: Name,
    /,
    *,
    cursor: Annotated[str | None, Parameter(help="Start after the event with this cursor.")] = None,
    all: Annotated[bool, flag("Start at the first event.")] = False,
) -> None:
    """Deliver again from a place in the history."""
    if all == bool(cursor):
        raise CliError("give either --cursor or --all")
    print(Client.default().webhooks.replay(name, cursor).name)


@app.command(name="rm")
def remove_webhooks(*name: Name) -> int:
    """Delete webhooks, with their logs."""
    return remove_named("webhook", name, lambda each: Client.default().webhooks.delete(each))
