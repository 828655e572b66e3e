"""`sandlot mcp`."""

from importlib.util import find_spec
from typing import Annotated, Any

from cyclopts import Parameter

from sandlot import AsyncClient
from sandlot_cli.commands.options import Record
from sandlot_cli.commands.policy import NO_POLICY, Policy
from sandlot_cli.commands.timers import NO_TIMERS, Timers
from sandlot_cli.errors import CliError
from sandlot_shared.protocol import wire


def mcp(
    *,
    template: Annotated[
        str, Parameter(help="What new sandboxes start from.")
    ] = wire.DEFAULT_TEMPLATE,
    label: Annotated[
        str, Parameter(help="The tools reach only sandboxes with the metadata mcp=LABEL.")
    ] = "default",
    record: Record = None,
    policy: Policy = NO_POLICY,
    timers: Timers = NO_TIMERS,
) -> None:
    if find_spec("mcp") is None:
        raise CliError("this needs the extra `mcp`: run `pip install '.[mcp]'` in the checkout")
    from sandlot_cli.mcp_server import Tools, build_server

    options: Any = {
        "network": policy.body(),
        "metadata": {"mcp": label},
        "record": record,
        **timers.options(),
    }
    build_server(Tools(AsyncClient.default(), template, options)).run()
