"""template, with its build, ls, tag, pool and rm."""

import os
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from sandlot import Client, OperationFailedError, TemplateInfo
from sandlot_cli.commands import built_in_templates
from sandlot_cli.commands.batch import remove_named
from sandlot_cli.commands.options import (
    Json,
    NoEntrypoint,
    RegistryLogin,
    flag,
    parse_env,
    parse_registry_login,
    repeated,
)
from sandlot_cli.commands.policy import NO_POLICY, Policy
from sandlot_cli.errors import CliError
from sandlot_cli.interrupts import interrupt, on_interrupt
from sandlot_cli.output import age, plain, print_json, print_table, size
from sandlot_cli.progress_bar import progress_bar

Version = Annotated[str, Parameter(help="NAME, NAME:TAG or NAME:VERSION.")]

_COLUMNS = ("NAME", "VERSION", "TAGS", "POOL", "CPUS", "MEMORY", "STORED", "CREATED")

app = App(name="template", help="Build and manage templates.")
app.command(built_in_templates.built_in)
app.command(built_in_templates.prepare)


@app.command
def build(
    name: Annotated[str, Parameter(help="NAME, or NAME:TAG for another tag than latest.")],
    folder: Annotated[
        Path | None, Parameter(help="Holds the Dockerfile and what it copies.")
    ] = None,
    /,
    *,
    file: Annotated[Path | None, Parameter(alias="-f", help="Another Dockerfile.")] = None,
    compose: Annotated[
        Path | None,
        Parameter(
            help="Save this Compose project running: its file, or its folder.", metavar="FILE"
        ),
    ] = None,
    image: Annotated[str | None, Parameter(help="From this image, with no Dockerfile.")] = None,
    archive: Annotated[Path | None, Parameter(help="From what `docker save` wrote.")] = None,
    sandbox: Annotated[str | None, Parameter(help="From this sandbox, as it is now.")] = None,
    build_arg: Annotated[
        tuple[str, ...], repeated("A value for an ARG, or for Compose's ${NAME}.", "NAME[=VALUE]")
    ] = (),
    target: Annotated[str | None, Parameter(help="The stage to build, if not the last.")] = None,
    secret: Annotated[
        tuple[str, ...], repeated("For RUN --mount=type=secret.", "id=ID[,src=FILE|,env=NAME]")
    ] = (),
    start: Annotated[str | None, Parameter(help="A command that runs in each sandbox.")] = None,
    ready: Annotated[str | None, Parameter(help="A command that succeeds once it is up.")] = None,
    ready_timeout: Annotated[
        float | None, Parameter(help="120 by default.", metavar="SECONDS")
    ] = None,
    timeout: Annotated[float | None, Parameter(help="3600 by default.", metavar="SECONDS")] = None,
    registry_login: RegistryLogin = None,
    registry: Annotated[
        str | None, Parameter(help="Which gets the login, if there are several.", metavar="HOST")
    ] = None,
    cpus: Annotated[int | None, Parameter(help="Of the build, and of its sandboxes.")] = None,
    memory_mib: Annotated[int | None, Parameter(help="Likewise.")] = None,
    disk_mib: Annotated[int | None, Parameter(help="Likewise.")] = None,
    pool: Annotated[int | None, Parameter(help="How many sandboxes to keep ready.")] = None,
    no_entrypoint: NoEntrypoint = False,
    no_cache: Annotated[bool, flag("Run every step anew.")] = False,
    policy: Policy = NO_POLICY,
) -> None:
    """Build a new version, and print its name. The log goes to standard error."""
    if sum(each is not None for each in (folder or file or compose, image, archive, sandbox)) != 1:
        raise CliError("give one of a folder (such as .), --image, --archive and --sandbox")
    name, _, tag = name.partition(":")
    user, password = parse_registry_login(registry_login)
    on_interrupt(interrupt)
    try:
        with progress_bar() as on_progress:
            version = Client.default().templates.build(
                name,
                folder,
                file=file,
                compose=compose,
                archive=archive,
                target=target,
                secrets=dict(map(parse_secret, secret)) or None,
                registry=registry,
                image=image,
                sandbox_id=sandbox,
                tags=[tag] if tag else None,
                args=parse_env(build_arg) or None,
                entrypoint=False if no_entrypoint else None,
                start=start,
                ready=ready,
                ready_timeout_s=ready_timeout,
                timeout_s=timeout,
                registry_user=user,
                registry_secret=password,
                cpus=cpus,
                memory_mib=memory_mib,
                disk_mib=disk_mib,
                pool_size=pool,
                use_cache=False if no_cache else None,
                network=policy.body(),
                on_log=_show_log,
                on_progress=on_progress,
            )
    except OperationFailedError as error:
        # The message ends with the last lines of the log, which the user has just seen.
        first, *rest = error.message.splitlines()
        hints = [line for line in rest if line.startswith("to let it through, allow ")]
        raise CliError(
            "; ".join([first, *(h.replace(", allow", ", add --allow") for h in hints)])
        ) from None
    print(version)


@app.command
def ls(*, json: Json = False) -> None:
    """List the versions of your templates. `sandlot template built-in` lists the others."""
    found = Client.default().templates.list()
    if json:
        print_json(found)
    else:
        print_table([_COLUMNS, *(row for info in found for row in _rows(info))])


@app.command
def tag(version: Version, tag: Annotated[str, Parameter(help="The tag to move.")], /) -> None:
    """Give a version a tag, which leaves the version that had it."""
    Client.default().templates.tag(version, tag.rpartition(":")[2])


@app.command
def pool(name: str, count: int, /) -> None:
    """Set how many sandboxes of the latest version each worker keeps ready."""
    Client.default().templates.set_pool(name, count)


@app.command
def rm(*version: Version) -> int:
    """Delete templates, or single versions. Their sandboxes carry on."""
    return remove_named("template", version, lambda each: Client.default().templates.delete(each))


def parse_secret(given: str) -> tuple[str, str]:
    """Takes what `docker build --secret` does. No error quotes it, since it may be the value."""
    fields = {key: value for key, _, value in (each.partition("=") for each in given.split(","))}
    if not fields.get("id") or fields.keys() - {"id", "type", "src", "source", "env"}:
        raise CliError("--secret takes id=ID,src=FILE or id=ID,env=VARIABLE")
    name, source = fields["id"], fields.get("src") or fields.get("source")
    variable = fields.get("env") or (fields.get("type") == "env" and (source or name))
    if variable or (not source and name in os.environ):
        if (value := os.environ.get(variable or name)) is None:
            raise CliError(f"--secret {name}: its variable is not set here")
        content = os.fsencode(value)
    else:
        content = Path(source or name).expanduser().read_bytes()
    try:
        return name, content.decode()
    except UnicodeDecodeError:
        raise CliError(f"--secret {name}: it is not UTF-8 text; encode it with base64") from None


def _show_log(text: str) -> None:
    sys.stderr.write("\n".join(map(plain, text.replace("\r", "").expandtabs().split("\n"))))
    sys.stderr.flush()


def _rows(info: TemplateInfo) -> list[tuple[str, ...]]:
    return [
        (
            *(info.name, each.id, ",".join(each.tags) or "-"),
            str(info.pool_size) if "latest" in each.tags else "-",
            *(
                str(each.cpus),
                f"{each.memory_mib} MiB",
                size(each.stored_bytes),
                age(each.created_at),
            ),
        )
        for each in info.versions
    ]
