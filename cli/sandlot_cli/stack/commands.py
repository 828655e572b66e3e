"""The stack's commands. Each imports server code only once it runs, and only on Linux."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from cyclopts import Parameter

from sandlot_cli.errors import CliError
from sandlot_cli.stack.configuration import configure
from sandlot_cli.stack.host.privileges import become_root, require_linux, tighten_umask
from sandlot_cli.stack.state import discovery
from sandlot_cli.stack.state.runtime import Roster, Runtime, Summary
from sandlot_shared.runtime.settings import SettingsError

Flag = Annotated[bool, Parameter(negative=())]


def up(
    *,
    detach: Annotated[Flag, Parameter(alias="-d")] = False,
    data_dir: Path | None = None,
    listen: str | None = None,
    pool: int | None = None,
    vmm: Literal["auto", "firecracker", "qemu"] | None = None,
    regions: str | None = None,
    tls_cert: Path | None = None,
    tls_key: Path | None = None,
    tls_ca: Path | None = None,
    install_deps: Flag = False,
    discard_secrets: Flag = False,
) -> None:
    """Start Sandlot on this machine. Asks for sudo if it needs to.

    Parameters
    ----------
    detach
        Return once a create would succeed, and leave the stack running.
    data_dir
        Where the stack keeps its data; /var/lib/sandlot by default.
    listen
        HOST:PORT of the API; 127.0.0.1:7900 by default. Port 0 picks a free one.
    pool
        How many sandboxes to keep ready; 4 by default.
    vmm
        By default Firecracker, where it is installed and KVM works; otherwise QEMU.
    regions
        Start a stack for each of these, as in eu,us, to try several regions on one machine.
    tls_cert
        Serve HTTPS with this PEM certificate and its chain. A renewed file is picked up.
    tls_key
        The certificate's private key.
    tls_ca
        The private CA that signed it, for this host's CLI and SDK to trust.
    install_deps
        Install the system packages that are missing.
    discard_secrets
        Go on without a lost encryption key. Erases sandboxes' variables, secrets and webhooks.
    """
    require_linux()
    tls = {"CERT": tls_cert, "KEY": tls_key, "CA": tls_ca}
    environ = os.environ | {f"SANDLOT_TLS_{k}_FILE": str(path) for k, path in tls.items() if path}
    configuration = configure(discovery.data_dir_to_start(data_dir), listen, pool, vmm, environ)
    configuration = msgspec.structs.replace(configuration, discards_secrets=discard_secrets)
    if regions is not None and not detach:
        raise CliError("--regions goes with --detach")
    become_root()
    from sandlot_cli.stack import api_certificate
    from sandlot_cli.stack.up.launch import Launch, refuse_joined_folder
    from sandlot_cli.stack.up.regions import up_in_regions

    refuse_joined_folder(configuration)
    if files := configuration.external.tls:
        try:
            api_certificate.check(files)
        except SettingsError as error:
            raise CliError(str(error)) from None
    if regions is None:
        Launch(configuration).up(detach, install_deps)
    else:
        up_in_regions(configuration, regions, install_deps)


def join(
    invitation: Annotated[Path, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    listen: str,
    data_dir: Path | None = None,
    install_deps: Flag = False,
) -> None:
    """Start a worker and its snapshotter, and return once they take sandboxes.

    Parameters
    ----------
    invitation
        A file with what `sandlot admin invite` printed, or - for standard input.
    listen
        HOST:PORT at which the apis reach this worker. Port 0 picks a free one.
    data_dir
        Where the worker keeps its VMs; /var/lib/sandlot by default.
    install_deps
        Install the system packages that are missing.
    """
    become_root()
    from sandlot_cli.deploy.invitation import read_invitation
    from sandlot_cli.stack.up.join import Join

    content = sys.stdin.buffer.read() if str(invitation) == "-" else invitation.read_bytes()
    Join(read_invitation(content), discovery.data_dir_to_start(data_dir), listen).up(
        True, install_deps
    )


def leave(*, data_dir: Path | None = None, timeout: float = 3600, undo: Flag = False) -> None:
    """Move this machine's sandboxes to other workers, or else suspend them, and take no new ones.

    It suspends all at once, for a machine that is about to stop. To move a few at a time, first
    run `sandlot admin drain`.

    Parameters
    ----------
    data_dir
        The worker's data folder.
    timeout
        Stop waiting after so many seconds. The drain goes on.
    undo
        Take sandboxes again, as the worker also does when it starts.
    """
    become_root()
    from sandlot_cli.stack.down.leave import cancel_leave, drain_host

    host = configure(discovery.data_dir_in_use(data_dir)).host
    if undo:
        cancel_leave(host)
    else:
        drain_host(host, timeout)
        print("No sandbox runs here any more.")


def down(*, data_dir: Path | None = None, purge: Flag = False, force: Flag = False) -> None:
    """Suspend every sandbox, and stop the local stack.

    Parameters
    ----------
    data_dir
        The stack's data folder; by default, that of the stack that your commands reach.
    purge
        Also delete the data folder, with every sandbox, key and event.
    force
        Stop even if a sandbox cannot be suspended. It then keeps only its disk. Builds are
        cut off rather than waited for.
    """
    become_root()
    from sandlot_cli.stack.down import shutdown

    shutdown.down(discovery.data_dir_in_use(data_dir), purge, force)


def status(*, data_dir: Path | None = None, json: Flag = False) -> None:
    """Show the local stack's processes.

    Parameters
    ----------
    data_dir
        The stack's data folder; by default, that of the stack that your commands reach.
    json
        Print one JSON object.
    """
    data_dir = discovery.data_dir_in_use(data_dir)
    roster, summary = _running(data_dir)
    if json:
        processes = [
            {"name": process.name, "pid": process.pid, "running": process.is_alive()}
            for process in roster.processes
        ]
        more = {"data_dir": str(data_dir), "supervisor_pid": roster.supervisor.pid}
        _print_json(msgspec.structs.asdict(summary) | more | {"processes": processes})
        return
    cpu = "an emulated CPU" if summary.accelerator == "tcg" else "KVM"
    print(f"Sandlot at {summary.url}, data in {data_dir}, {summary.vmm} with {cpu}")
    for process in roster.processes:
        print(f"  {process.name:<13}{process.pid if process.is_alive() else 'restarting'}")


def env(*, data_dir: Path | None = None, json: Flag = False) -> None:
    """Print the settings that point Sandlot's and E2B's SDKs here, for `eval "$(sandlot env)"`.

    Parameters
    ----------
    data_dir
        The stack's data folder; by default, that of the stack that your commands reach.
    json
        Print one JSON object.
    """
    data_dir = discovery.data_dir_in_use(data_dir)
    _running(data_dir)
    stack = discovery.find(data_dir)
    variables = {"SANDLOT_URL": stack.url, "SANDLOT_API_KEY": stack.api_key}
    variables |= {f"E2B_{name}_URL": stack.url for name in ("API", "SANDBOX", "VOLUME_API")}
    # E2B's SDK sends nothing to this domain here, but its default would be E2B's cloud.
    variables |= {"E2B_API_KEY": stack.api_key, "E2B_DOMAIN": "localhost"}
    if stack.ca_file:
        variables["SANDLOT_CA_FILE"] = stack.ca_file
    if json:
        _print_json(variables)
        return
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")


def doctor(*, data_dir: Path | None = None) -> None:
    """Check this host and say how to fix what is missing.

    Parameters
    ----------
    data_dir
        The data folder to check; by default, that of the stack that your commands reach.
    """
    require_linux()
    from sandlot_cli.stack.doctor.checks import run_checks

    findings = list(run_checks(discovery.data_dir_in_use(data_dir)))
    for finding in findings:
        print(f"{finding.level:<9}{finding.text}")
        if finding.remedy:
            print(f"{'':<9}{finding.remedy}")
    if any(finding.level == "problem" for finding in findings):
        raise CliError("fix the problems above, then run `sandlot up`")


def install(
    program: Literal["firecracker"],
    /,
    *,
    release: str | None = None,
    sha256: str | None = None,
    releases_url: str | None = None,
) -> None:
    """Download Firecracker and its jailer from their makers, and verify the checksum.

    Parameters
    ----------
    program
        What to install.
    release
        Its version; by default the one that Sandlot is tested with.
    sha256
        The archive's checksum; by default the one published beside it.
    releases_url
        A mirror of the makers' release downloads.
    """
    become_root()
    from sandlot_cli.stack.host import firecracker_release
    from sandlot_shared.runtime.files import restrict
    from sandlot_worker.microvm.vmm.firecracker_binaries import install_folder

    folder = install_folder(configure(discovery.data_dir_in_use(None)).host)
    version = firecracker_release.install(folder, release, releases_url, sha256)
    restrict(folder, 0o755)
    print(
        f"Installed {program} {version} in {folder}. The next `sandlot up` takes it if KVM works."
    )


def serve(service: Literal["api", "scheduler", "worker", "snapshotter"], /) -> None:
    """Run one service, configured by SANDLOT_* variables.

    Parameters
    ----------
    service
        The service to run.
    """
    require_linux()
    tighten_umask()
    from sandlot_shared.runtime.startup import start

    start(f"sandlot_{service}")


def _running(data_dir: Path) -> tuple[Roster, Summary]:
    require_linux()
    runtime = Runtime(data_dir)
    roster, summary = runtime.roster(), runtime.summary()
    if roster is None:
        raise CliError(f"no stack is running in {data_dir}; run `sandlot up --detach`")
    if not roster.supervisor.is_alive():
        raise CliError(
            f"the stack in {data_dir} has lost its supervisor; "
            "run `sandlot up --detach` or `sandlot down`"
        )
    if summary is None:
        raise CliError(f"the stack in {data_dir} is still starting")
    return roster, summary


def _print_json(value: object) -> None:
    print(msgspec.json.encode(value).decode())
