"""Runs in each kernel as it starts, in the user's namespace, and leaves no name there."""


def _set_up() -> None:
    import json
    import os
    import random
    import socket
    import sys
    from typing import Any

    from IPython import get_ipython
    from IPython.core.formatters import BaseFormatter

    shell, hostname = get_ipython(), None
    replaced: dict[str, str | None] = {}

    def before_cell(*_: object) -> None:
        nonlocal hostname
        variables = shell.kernel.get_parent().get("metadata", {})
        if variables and hostname != socket.gethostname():
            # This is a new sandbox, whose memory is the same as its siblings'.
            hostname = socket.gethostname()
            os.environ.update(variables["sandbox"])
            random.seed()
            if numpy_random := sys.modules.get("numpy.random"):
                numpy_random.seed()
        for name, value in variables.get("cell", {}).items():
            replaced[name], os.environ[name] = os.environ.get(name), value

    def after_cell(*_: object) -> None:
        while replaced:
            name, value = replaced.popitem()
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value

    def columns(frame: Any) -> dict[str, list[Any]]:
        table = json.loads(frame.to_json(orient="split", date_format="iso", default_handler=str))
        rows = table["data"]
        return {str(name): [row[at] for row in rows] for at, name in enumerate(table["columns"])}

    def as_json(value: object) -> object:
        try:
            return json.loads(json.dumps(value, allow_nan=False))
        except (TypeError, ValueError, RecursionError):
            return None

    class TableFormatter(BaseFormatter):
        format_type, print_method, _return_type = "application/vnd.table+json", "_repr_table_", dict

    formatters = shell.display_formatter.formatters
    formatters[TableFormatter.format_type] = tables = TableFormatter(parent=shell.display_formatter)
    tables.for_type_by_name("pandas.core.frame", "DataFrame", columns)
    for kind in (dict, list):
        formatters["application/json"].for_type(kind, as_json)
    shell.events.register("pre_run_cell", before_cell)
    shell.events.register("post_run_cell", after_cell)


_set_up()
del _set_up
