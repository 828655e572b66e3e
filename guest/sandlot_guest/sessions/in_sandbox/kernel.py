"""Runs cells in IPython. The agent copies this script out, and the sandbox's own Python runs it.

`sessions/programs.py` describes the lines that it reads and reports. A cell's input and output are
descriptors 0 to 2, so they include what its C libraries and child processes write. Its results and
its error go to the file `report`, as the api's `CellReport`.
"""

import asyncio
import base64
import gc
import json
import math
import os
import random
import re
import signal
import subprocess
import sys
import warnings
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

gc.disable()  # Collections would slow the imports, and find almost nothing.
try:
    from IPython.core.displayhook import DisplayHook
    from IPython.core.displaypub import DisplayPublisher
    from IPython.core.formatters import BaseFormatter
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config
except ImportError:
    sys.exit(127)

# With the error and the summaries, these stay within the agent's limit for a report.
MAX_RESULTS_BYTES = 8 * 1024 * 1024
MAX_RESULTS = 1000
MAX_TABLE_VALUES = 100_000
MAX_ERROR_CHARACTERS = 16_000
MAX_SUMMARY_CHARACTERS = 8_000

_TABLE = "application/vnd.sandlot.table+json"
_TEXTS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
}
_BINARIES = {"image/png": "png", "image/jpeg": "jpeg", "application/pdf": "pdf"}
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class Report:
    """What one cell has produced, other than its output."""

    def __init__(self) -> None:
        self.results: list[dict[str, Any]] = []
        self.error: dict[str, str] | None = None
        self.truncated = False
        self._size_bytes = 0

    def add(self, formats: dict[str, Any], is_main: bool) -> None:
        """Adds a result, without those of its formats that no longer fit."""
        if len(self.results) >= MAX_RESULTS and not is_main:
            self.truncated = True
            return
        result: dict[str, Any] = {}
        for mime, value in formats.items():
            try:
                field, value = _field(mime, value)
                size_bytes = len(_encode([mime, value]))
            except (TypeError, ValueError, RecursionError):
                continue  # JSON cannot hold it, as with a list of arbitrary objects.
            if self._size_bytes + size_bytes > MAX_RESULTS_BYTES:
                self.truncated = True
                if field != "text" or self._size_bytes > MAX_RESULTS_BYTES:
                    continue
                value = _shorten(value, MAX_SUMMARY_CHARACTERS)
                size_bytes = len(_encode(value))
            self._size_bytes += size_bytes
            (result if field else result.setdefault("extra", {}))[field or mime] = value
        if table := result.get("table"):
            self.truncated |= len(table["rows"]) < table["total_rows"]
        if result:
            self.results.append(result | {"is_main": is_main})

    def fail(self, error: BaseException, traceback: str = "") -> None:
        name, message = type(error).__name__, ""
        with suppress(Exception):
            message = str(error)
        texts = {"name": name, "message": message, "traceback": traceback or f"{name}: {message}"}
        self.truncated |= any(len(text) > MAX_ERROR_CHARACTERS for text in texts.values())
        self.error = {key: _shorten(text, MAX_ERROR_CHARACTERS) for key, text in texts.items()}

    def summaries(self) -> dict[str, str]:
        """The results and the error as text, for those who read the cell as a command."""
        texts = {
            "stdout": "\n".join(result.get("text", "(no text)") for result in self.results),
            "stderr": self.error["traceback"].strip() if self.error else "",
        }
        headings = {"stdout": "[result]\n", "stderr": "[error]\n"}
        return {
            name: f"{headings[name]}{_shorten(text, MAX_SUMMARY_CHARACTERS)}\n"
            for name, text in texts.items()
            if text
        }


def _field(mime: str, value: Any) -> tuple[str, Any]:
    """A format's field in a result, which is empty if it has none of its own, and its value."""
    if mime in _BINARIES:
        data = value if isinstance(value, bytes) else base64.b64decode(value)
        return _BINARIES[mime], base64.b64encode(data).decode()
    if mime in _TEXTS and isinstance(value, str):
        return _TEXTS[mime], value
    if isinstance(value, bytes):
        return "", base64.b64encode(value).decode()
    # A copy, since the cell may go on to change a list that it has displayed.
    return {"application/json": "json", _TABLE: "table"}.get(mime, ""), json.loads(_encode(value))


def _encode(value: object) -> bytes:
    return json.dumps(value, allow_nan=False, ensure_ascii=False).encode(errors="replace")


def _shorten(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}\n...\n{text[-most // 2 :]}"


def _table(frame: Any) -> dict[str, Any]:
    """It does not use pandas's `to_json`, which rounds numbers and times, and fails on bytes."""
    head = frame.iloc[: MAX_TABLE_VALUES // max(len(frame.columns), 1)]
    return {
        "columns": [str(name) for name in head.columns],
        "index": _json_value(head.index.tolist()),
        "rows": _json_value(head.astype(object).to_numpy().tolist()),
        "total_rows": len(frame),
    }


def _json_value(value: Any) -> Any:
    """A missing value becomes None, and one that JSON lacks becomes text."""
    if isinstance(value, (int, str)) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, (list, tuple)):
        return [each if type(each) in (int, str) else _json_value(each) for each in value]
    if isinstance(value, dict):
        return {str(key): _json_value(each) for key, each in value.items()}
    numpy = sys.modules["numpy"]
    if isinstance(value, (numpy.ndarray, numpy.bool_, numpy.integer, numpy.float32)):
        return _json_value(value.tolist())
    if sys.modules["pandas"].isna(value) is True:
        return None
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


class _TableFormatter(BaseFormatter):
    format_type, print_method, _return_type = _TABLE, "_repr_sandlot_table_", dict


class _MainResult(DisplayHook):
    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: dict[str, Any], md_dict: object = None) -> None:
        self.shell.report.add(format_dict, is_main=True)

    def finish_displayhook(self) -> None:
        self._is_active = False


class _Displays(DisplayPublisher):
    def publish(self, data: dict[str, Any], *_: object, **__: object) -> None:
        self.shell.report.add(data, is_main=False)

    def clear_output(self, wait: bool = False) -> None:
        pass


class Shell(InteractiveShell):
    report = Report()
    # pandas takes a shell without this attribute for a terminal, and cuts tables to 80 characters.
    kernel = None

    def init_user_ns(self) -> None:
        super().init_user_ns()
        self.push({"exit": sys.exit, "quit": sys.exit}, interactive=False)

    def enable_gui(self, gui: object = None) -> None:
        """`%matplotlib inline` calls this."""

    def system(self, cmd: str) -> None:
        """Runs `!cmd`. IPython's own ways swallow an interrupt, and let the cell go on."""
        self.user_ns["_exit_code"] = subprocess.call(
            self.var_expand(cmd, depth=1), shell=True, executable=os.environ.get("SHELL")
        )

    def _showtraceback(self, etype: object, evalue: BaseException, stb: list[str]) -> None:
        self.report.fail(evalue, _COLOURS.sub("", self.InteractiveTB.stb2text(stb)))


def _new_shell() -> Shell:
    config = Config({"HistoryManager": {"enabled": False}})
    shell = Shell.instance(
        config=config, displayhook_class=_MainResult, display_pub_class=_Displays, xmode="Plain"
    )
    warnings.filterwarnings("ignore", "To exit: use")
    formatter = shell.display_formatter
    formatter.formatters[_TABLE] = tables = _TableFormatter(parent=formatter)
    for module in ("pandas.core.frame", "pandas"):
        tables.for_type_by_name(module, "DataFrame", _table)
    for kind in (dict, list):
        formatter.formatters["application/json"].for_type(kind, lambda value: value)
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)

    def run_until_complete(cell: Coroutine[Any, Any, Any]) -> Any:
        task = loop.create_task(cell)
        try:
            return loop.run_until_complete(task)
        except KeyboardInterrupt:
            # Otherwise the cell would go on as soon as another one awaits something.
            task.cancel()
            loop.run_until_complete(asyncio.wait([task]))
            raise

    shell.loop_runner = run_until_complete
    return shell


class Variables:
    """Applies what differs from the last cell's variables, so the code's own changes stay."""

    def __init__(self) -> None:
        self._given: dict[bytes, bytes] = {}
        self._replaced: dict[bytes, bytes | None] = {}

    def apply(self, packed: bytes) -> None:
        given = dict(each.split(b"=", 1) for each in packed.split(b"\0") if each)
        for name in self._given.keys() - given.keys():
            os.environb.pop(name, None)
            if (before := self._replaced.pop(name)) is not None:
                os.environb[name] = before
        for name, value in given.items() - self._given.items():
            self._replaced.setdefault(name, os.environb.get(name))
            os.environb[name] = value
        self._given = given


class Kernel:
    def __init__(self, reports: str) -> None:
        os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
        self._shell = _new_shell()
        self._variables = Variables()
        self._hostname, self._pid = os.uname().nodename, os.getpid()
        self._in_cell = False
        self._exit_code = 0
        self._reports = os.open(reports, os.O_WRONLY)
        self._lines = os.dup(0)
        # As in Jupyter, modules are found in the first folder and in the present one.
        sys.path[0:1], sys.argv[:] = [os.getcwd(), ""], [""]
        for stream in (sys.stdout, sys.stderr):
            stream.reconfigure(errors="backslashreplace", line_buffering=True, write_through=False)
        self._detach()

    def serve(self) -> None:
        with open(self._lines) as lines:
            for line in lines:
                verb, argument = line.split()
                if verb == "run":
                    self._run(argument)
                else:
                    os.write(self._reports, f"{argument} {self._exit_code}\n".encode())

    def _run(self, folder: str) -> None:
        shell = self._shell
        report = shell.report = Report()
        count = shell.execution_count
        self._variables.apply(_read(f"{folder}/variables"))
        self._reseed_in_a_new_sandbox()
        code = _read(f"{folder}/script").decode(errors="replace")
        for fd, name in enumerate(("stdin", "stdout", "stderr")):
            _reopen(fd, f"{folder}/{name}", os.O_WRONLY if fd else os.O_RDONLY)
        _renew_streams()
        try:
            try:
                self._in_cell = True
                os.write(self._reports, b"begun\n")
                outcome = shell.run_cell(code, store_history=True)
                failure = outcome.error_before_exec or outcome.error_in_exec
            finally:
                self._in_cell = False
        except KeyboardInterrupt as interrupt:
            failure = interrupt
        _flush()
        if os.getpid() != self._pid:
            os._exit(0)  # The cell has forked, and its child must not read the agent's lines.
        shell.report = Report()
        if failure is not None and not report.error:
            report.fail(failure)
        self._exit_code = int(report.error is not None)
        self._detach()
        _write_report(folder, report, count)

    def _detach(self) -> None:
        """Lets go of a cell's input and output, and undoes its changes to the interrupt."""
        signal.signal(signal.SIGINT, self._on_interrupt)
        for fd in range(3):
            _reopen(fd, os.devnull, os.O_RDWR)

    def _on_interrupt(self, *_: object) -> None:
        if self._in_cell:
            raise KeyboardInterrupt

    def _reseed_in_a_new_sandbox(self) -> None:
        """A new sandbox has the same memory as its siblings, and would draw the same numbers."""
        if self._hostname != (hostname := os.uname().nodename):
            self._hostname = os.environ["HOSTNAME"] = hostname
            random.seed()
            if numpy_random := sys.modules.get("numpy.random"):
                numpy_random.seed()


def _write_report(folder: str, report: Report, execution_count: int) -> None:
    summaries = report.summaries()
    for name, text in summaries.items():
        with open(f"{folder}/{name}", "w", encoding="utf-8", errors="replace") as stream:
            stream.write(text)
    fields = {"results": report.results, "error": report.error, "truncated": report.truncated}
    with open(f"{folder}/report", "wb") as file:
        file.write(_encode(fields | {"execution_count": execution_count, "summaries": summaries}))


def _renew_streams() -> None:
    """An earlier cell may have read ahead in its input, or closed its output."""
    sys.stdin = os.fdopen(0, closefd=False)
    for fd, name in ((1, "stdout"), (2, "stderr")):
        if getattr(getattr(sys, name), "closed", False):
            setattr(sys, name, os.fdopen(fd, "w", 1, errors="backslashreplace", closefd=False))


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):
            stream.flush()


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _reopen(fd: int, path: str, flags: int) -> None:
    if (opened := os.open(path, flags)) == fd:
        os.set_inheritable(fd, True)
    else:
        os.dup2(opened, fd)
        os.close(opened)


if __name__ == "__main__":
    kernel = Kernel(sys.argv[1])
    gc.freeze()
    gc.enable()
    kernel.serve()
