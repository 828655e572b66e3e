"""The file by which the caller's CLI and SDK find the local stack."""

import os
import pwd
from contextlib import suppress
from pathlib import Path

import msgspec

from sandlot.connection import local_stack_file
from sandlot_cli.errors import CliError
from sandlot_cli.stack.host.files import write_file
from sandlot_cli.stack.host.privileges import acting_as, sudo_caller
from sandlot_cli.stack.state.runtime import Runtime
from sandlot_shared.runtime.settings import DEFAULT_DATA_DIR


class LocalStack(msgspec.Struct, kw_only=True):
    version: int = 1
    url: str
    api_key: str
    data_dir: str
    ca_file: str | None = None


def data_dir_to_start(given: Path | None) -> Path:
    return _real(given or os.environ.get("SANDLOT_DATA_DIR") or DEFAULT_DATA_DIR)


def data_dir_in_use(given: Path | None) -> Path:
    """The given folder, or else that of the stack which the caller's other commands reach."""
    if given is None and not os.environ.get("SANDLOT_DATA_DIR"):
        for path in _files():
            if stack := _read(path):
                return Path(stack.data_dir)
    return data_dir_to_start(given)


def find(data_dir: Path) -> LocalStack:
    for path in (Runtime(data_dir).connection_file, *_files()):
        if (stack := _read(path)) and Path(stack.data_dir) == data_dir:
            return stack
    raise CliError(f"another user started the stack in {data_dir}; run `sandlot up` to join it")


def publish(stack: LocalStack) -> bool:
    """Returns whether the caller's CLI and SDK now find this stack by themselves."""
    data_dir, content = Path(stack.data_dir), msgspec.json.encode(stack)
    runtime = Runtime(data_dir)
    write_file(runtime.connection_file, content, owner=sudo_caller())
    paths = [path for path in _files() if _may_overwrite(path, data_dir)]
    runtime.write_published_files(sorted({*runtime.published_files(), *map(str, paths)}))
    written = []
    for path in paths:
        # If the home folder is missing or read-only, the user can still run `sandlot env`.
        with suppress(OSError):
            _write_for_its_owner(path, content)
            written.append(path)
    return _files()[0] in written


def withdraw(data_dir: Path) -> None:
    for path in {*_files(), *map(Path, Runtime(data_dir).published_files())}:
        if (stack := _read(path)) and Path(stack.data_dir) == data_dir:
            path.unlink(missing_ok=True)


def _may_overwrite(path: Path, data_dir: Path) -> bool:
    holder = _read(path)
    if holder is None or data_dir in (Path(holder.data_dir), _real(DEFAULT_DATA_DIR)):
        return True
    return not Runtime(Path(holder.data_dir)).is_running()


def _files() -> list[Path]:
    """The discovery files to use: the caller's and, under sudo, root's after it."""
    caller = sudo_caller()
    if caller is None or os.environ.get("XDG_CONFIG_HOME"):
        return [local_stack_file()]
    files = []
    for uid in (caller.uid, 0):
        with suppress(KeyError):
            files.append(Path(pwd.getpwuid(uid).pw_dir, ".config/sandlot/local.json"))
    return files


def _write_for_its_owner(path: Path, content: bytes) -> None:
    def write() -> None:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        write_file(path, content)

    if caller := sudo_caller():
        # Write as the caller if possible, so that the caller owns the file and any new folders.
        with suppress(PermissionError), acting_as(caller):
            write()
            return
    write()


def _read(path: Path) -> LocalStack | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=LocalStack)
    except (OSError, msgspec.DecodeError):
        return None


def _real(path: str | Path) -> Path:
    path = Path(path)
    if path.parts[:1] == ("~",) and sudo_caller():
        # A shell leaves the tilde in `--data-dir=~/x`, and it must mean the same after sudo.
        path = Path(f"~{os.environ.get('SUDO_USER', '')}", *path.parts[1:])
    return Path(os.path.realpath(os.path.expanduser(path)))
