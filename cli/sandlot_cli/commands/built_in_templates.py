"""template prepare, and the list of the built-in templates."""

from typing import Annotated

from cyclopts import Parameter

from sandlot import BuiltInTemplateInfo, Client
from sandlot_cli.commands.options import Json, flag
from sandlot_cli.errors import CliError
from sandlot_cli.output import print_json, print_table

_COLUMNS = ("NAME", "CPUS", "MEMORY", "DISK", "PREPARED", "DESCRIPTION")


def built_in(*, json: Json = False) -> None:
    """List the built-in templates."""
    found = Client.default().templates.built_in()
    if json:
        print_json(found)
    else:
        print_table([_COLUMNS, *map(_row, found)])


def prepare(
    *name: Annotated[str, Parameter(help="base, dev, docker or science.")],
    install_deps: Annotated[bool, flag("Install the system packages that are missing.")] = False,
) -> None:
    """Build built-in templates on this host, ahead of their first use. It needs no stack."""
    from sandlot_cli.stack.host.privileges import become_root, require_linux
    from sandlot_shared.domain.built_ins import BUILT_INS, built_in_name

    templates = [known for each in name if (known := built_in_name(each))]
    if not name or len(templates) < len(name):
        raise CliError(f"name one or more of the built-in templates: {', '.join(BUILT_INS)}")
    require_linux()
    become_root()
    from sandlot_cli.stack.host.prepare import prepare_templates

    prepare_templates(templates, install_deps)


def _row(info: BuiltInTemplateInfo) -> tuple[str, ...]:
    note = " (your own template of this name hides it)" if info.hidden else ""
    sizes = (str(info.cpus), f"{info.memory_mib} MiB", f"{info.disk_mib} MiB")
    return (info.name, *sizes, "yes" if info.prepared else "no", info.description + note)
