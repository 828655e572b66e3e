"""resize."""

from typing import Annotated

from cyclopts import Parameter

from sandlot import Sandbox
from sandlot_cli.commands.options import Json, Reference, Wait, flag
from sandlot_cli.errors import CliError
from sandlot_cli.output import print_json
from sandlot_cli.progress_bar import progress_bar


def resize(
    sandbox: Reference,
    /,
    *,
    cpus: Annotated[int | None, Parameter(help="Its CPUs. Needs --restart.")] = None,
    memory_mib: Annotated[int | None, Parameter(help="Its memory. Needs --restart.")] = None,
    disk_mib: Annotated[int | None, Parameter(help="Its disk, which can only grow.")] = None,
    restart: Annotated[bool, flag("Allow a boot, which keeps files and ends processes.")] = False,
    wait: Wait = True,
    json: Json = False,
) -> None:
    if cpus is None and memory_mib is None and disk_mib is None:
        raise CliError("give --cpus, --memory-mib or --disk-mib")
    with progress_bar() as on_progress:
        operation = Sandbox.get(sandbox).resize(
            cpus=cpus,
            memory_mib=memory_mib,
            disk_mib=disk_mib,
            restart=restart,
            wait=wait,
            on_progress=on_progress,
        )
    if json:
        print_json(operation)
    else:
        print(sandbox if wait else operation.id)
