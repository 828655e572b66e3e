"""`sandlot code`."""

import codecs
import itertools
import sys
from dataclasses import replace
from functools import partial
from importlib.util import decode_source
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from sandlot import CellResult, CodeResult, Sandbox
from sandlot_cli.commands.options import Env, Json, Reference, parse_env
from sandlot_cli.commands.policy import explain_denials
from sandlot_cli.commands.stdio import JSON_FIELDS, add_to_policy, exit_code_of
from sandlot_cli.errors import CliError
from sandlot_cli.interrupts import interrupt, on_interrupt
from sandlot_cli.output import print_json, warn
from sandlot_shared.protocol import wire

_IMAGE_FORMATS = ("png", "jpeg", "svg", "pdf")


def code(
    sandbox: Reference,
    text: Annotated[str | None, Parameter(help="Python. By default, standard input.")] = None,
    /,
    *,
    file: Annotated[Path | None, Parameter(alias="-f", help="Run this local file.")] = None,
    save: Annotated[
        Path | None, Parameter(help="Save the images in this folder.", metavar="FOLDER")
    ] = None,
    context: Annotated[str, Parameter(help="A context's id or name.")] = wire.DEFAULT_CONTEXT,
    env: Env = (),
    timeout: Annotated[
        float | None, Parameter(help="Interrupt the cell then, and exit 124.", metavar="SECONDS")
    ] = None,
    json: Json = False,
) -> int:
    if text is not None and file:
        raise CliError("give the code or --file, not both")
    source = _read(file) if text is None else text
    if save:
        save.mkdir(parents=True, exist_ok=True)
    box = Sandbox.get(sandbox)
    on_interrupt(interrupt)
    result = box.run_code(
        source,
        context=context,
        env=parse_env(env),
        timeout_s=timeout,
        on_stdout=None if json else partial(print, end="", flush=True),
        on_stderr=None if json else partial(print, end="", flush=True, file=sys.stderr),
    )
    if json:
        fields = (*JSON_FIELDS, "results", "error", "execution_count")
        print_json({name: getattr(result, name) for name in fields})
    else:
        _print_results(result)
    images = [image for each in result.results if (image := _image(each))]
    if save:
        for suffix, data in images:
            warn(f"saved {_save(save, suffix, data)}")
    elif images and not json:
        warn("to keep a cell's images, add --save FOLDER")
    if result.error:
        explain_denials(result.denied, add_to_policy(sandbox))
    # The cell has not failed if, say, a table was too long to send whole.
    return exit_code_of(replace(result, truncated=False))


def _read(file: Path | None) -> str:
    """Decodes source as Python does, and also UTF-16 with a byte-order mark."""
    if file is None and sys.stdin.isatty():
        raise CliError("give the code as an argument, with --file or on standard input")
    with file.open("rb") if file else sys.stdin.buffer as stream:
        data = stream.read(wire.MAX_BODY_BYTES + 1)
    name = file or "standard input"
    if len(data) > wire.MAX_BODY_BYTES:
        raise CliError(f"{name} is over the limit of {wire.MAX_BODY_BYTES} bytes for a cell")
    try:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return data.decode("utf-16").replace("\r\n", "\n")
        if b"\0" not in data:
            return decode_source(data)
    except (SyntaxError, UnicodeError):
        pass
    raise CliError(f"{name} is not UTF-8; convert it, or name its encoding in a `# coding:` line")


def _print_results(result: CodeResult) -> None:
    texts = [each.text for each in result.results if each.text is not None]
    if texts and result.stdout[-1:] not in ("", "\n"):
        print()
    for text in texts:
        print(text, flush=True)
    if error := result.error:
        print(error.traceback.strip() or f"{error.name}: {error.message}", file=sys.stderr)
    if result.truncated:
        warn("part of the cell's output or results is missing; write large ones to a file")


def _image(result: CellResult) -> tuple[str, bytes] | None:
    for suffix in _IMAGE_FORMATS:
        if data := getattr(result, suffix):
            return suffix, data.encode() if isinstance(data, str) else data
    return None


def _save(folder: Path, suffix: str, data: bytes) -> Path:
    """Takes the first free name, so that one cell's images never replace another's."""
    paths = (folder / f"image-{number}.{suffix}" for number in itertools.count(1))
    path = next(each for each in paths if not each.exists())
    with path.open("xb") as file:
        file.write(data)
    return path
