"""The stack's commands. Each imports server code only once it runs, and only on Linux."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from cyclopts import Parameter

from sandlot_cli.errors import CliError
from sandlot_cli.stack import discovery
from sandlot_cli.stack.configuration import configure
from sandlot_cli.stack.privileges import become_root, require_linux
from sandlot_cli.stack.runtime import Roster, Runtime, Summary

Flag = Annotated[bool, Parameter(negative=())]


def up(
    *,
    detach: Annotated[Flag, Parameter(alias="-d")] = False,
    data_dir: Path | None = None,
    listen: str | None = None,
    pool: int | None = None,
    vmm: Literal["auto", "firecracker", "qemu"] | None = None,
    regions: str | None = None,
    install_deps: Flag = False,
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
    install_deps
        Install the system packages that are missing.
    """
    require_linux()
    configuration = configure(discovery.data_dir_to_start(data_dir), listen, pool, vmm)
    if regions is not None and not detach:
        raise CliError("--regions goes with --detach")
    become_root()
    from sandlot_cli.stack.launch import Launch, refuse_joined_folder
    from sandlot_cli.stack.regions import up_in_regions

    refuse_joined_folder(configuration)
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
    from sandlot_cli.stack.invitation import read_invitation
    from sandlot_cli.stack.joining import Join

    content = sys.stdin.buffer.read() if str(invitation) == "-" else invitation.read_bytes()
    Join(read_invitation(content), discovery.data_dir_to_start(data_dir), listen).up(
        True, install_deps
    )


def leave(*, data_dir: Path | None = None, timeout: float = 3600, undo: Flag = False) -> None:
    """Move this machine's sandboxes to other workers, or else suspend them, and take no new ones.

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
    from sandlot_cli.stack import leaving

    host = configure(discovery.data_dir_in_use(data_dir)).host
    if undo:
        leaving.stay(host)
    else:
        leaving.leave(host, timeout)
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
        Stop even if a sandbox cannot be suspended. It then keeps only its disk.
    """
    become_root()
    from sandlot_cli.stack import shutdown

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
    # No call goes by this domain, but its default is E2B's cloud.
    variables |= {"E2B_API_KEY": stack.api_key, "E2B_DOMAIN": "localhost"}
    if json:
        _print_json(variables)
        return
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")


def doctor(*, data_dir: Path | None = None) -> None:
    """Check this host and say how to mend what is missing.

    Parameters
    ----------
    data_dir
        The data folder to check; by default, that of the stack that your commands reach.
    """
    require_linux()
    from sandlot_cli.stack.checkup import examine

    findings = list(examine(discovery.data_dir_in_use(data_dir)))
    for finding in findings:
        print(f"{finding.level:<9}{finding.text}")
        if finding.remedy:
            print(f"{'':<9}{finding.remedy}")
    if any(finding.level == "problem" for finding in findings):
        raise CliError("mend the problems above, then run `sandlot up`")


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
    from sandlot_cli.stack import firecracker_release
    from sandlot_worker.vmm.firecracker_binaries import install_folder

    folder = install_folder(configure(discovery.data_dir_in_use(None)).host)
    version = firecracker_release.install(folder, release, releases_url, sha256)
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
    from sandlot_shared.startup import start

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
