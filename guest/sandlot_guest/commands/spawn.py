"""Starts a process as a user. posix_spawn, unlike fork, does not copy the agent's page tables."""

import errno
import os
import signal
from collections.abc import Callable

from sandlot_guest import errors, logins
from sandlot_guest.accounts import Account
from sandlot_guest.commands.input import set_size
from sandlot_guest.commands.output import Outputs
from sandlot_guest.errors import RequestError, error_for, printable

_SYSTEM_PATH = b"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# A child would inherit the signals that Python ignores. Listing all signals is faster than listing
# only those, because glibc 2.36 queries the kernel about each one that is left out.
_ALL_SIGNALS = tuple(map(int, signal.valid_signals()))
_USUAL_SCHEDULING = (os.SCHED_OTHER, os.sched_param(0))

# Starts a program from its arguments, environment, folder and three streams, and gives its pid.
Start = Callable[[bytes, list[bytes], dict[bytes, bytes], bytes, tuple[int, int, int]], int]


class CannotExecute(Exception):
    """The program cannot be run. As in a shell, the command counts as having run and failed."""

    def __init__(self, exit_code: int, message: str) -> None:
        super().__init__(message)
        self.exit_code = exit_code
        self.message = message


def find_shell() -> bytes:
    return b"/bin/bash" if os.access(b"/bin/bash", os.X_OK) else b"/bin/sh"


def shell_argv(script: bytes) -> list[bytes]:
    # Not a login shell: reading the profiles costs several times what the shell does.
    return [find_shell(), b"-c", b"--", script]


def spawn(
    account: Account,
    argv: list[bytes],
    cwd: bytes,
    variables: list[bytes],
    stdin: bytes | None,
    terminal_size: bytes,
    outputs: Outputs,
    in_container: Start | None = None,
) -> tuple[int, int | None]:
    """Returns the pid, and the agent's end of the input if that stays open.

    The input stays open for a terminal, which has a single output, and as a pipe if `stdin` is
    None. An empty program means the account's login shell. With `in_container`, the agent
    must have the container's root.
    """
    opened: list[int] = []
    stdout, stderr = outputs.streams
    try:
        if not terminal_size:
            outputs.open_pipes(account.uid, account.gid)
        # The user must own the terminal or the input pipe too, to reopen it by name.
        with account:
            folder = _enter(account, cwd)
            if in_container:
                environment = _container_environment(account, variables)
            else:
                environment = _environment(account, folder, variables)
            program = _find_program(argv[0] or account.shell, environment[b"PATH"])
            if terminal_size:
                opened += (terminal := os.openpty())
                set_size(terminal[0], terminal_size)
                opened.append(our_input := os.dup(terminal[0]))
                their_input, theirs = None, (terminal[1], terminal[1], terminal[1])
                environment.setdefault(b"TERM", b"xterm-256color")
            else:
                their_input, our_input = os.pipe() if stdin is None else (_open_input(stdin), -1)
                opened += [fd for fd in (their_input, our_input) if fd >= 0]
                theirs = (their_input, stdout.write_end, stderr.write_end)
            if not in_container:
                pid = _posix_spawn(program, argv, environment, theirs, bool(terminal_size))
        if in_container:
            pid = in_container(program, argv, environment, folder, theirs)
        opened[:] = [] if their_input is None else [their_input]
        if terminal_size:
            stdout.connect(terminal)
        return pid, our_input if our_input >= 0 else None
    except OSError as error:
        if exit_code := errors.EXIT_CODES.get(error.errno):
            raise CannotExecute(exit_code, f"{printable(argv[0])}: {error.strerror}") from None
        raise error_for(error, argv[0]) from None
    finally:
        for fd in opened:
            os.close(fd)
        os.chdir(b"/")


def _posix_spawn(
    program: bytes,
    argv: list[bytes],
    environment: dict[bytes, bytes],
    stdio: tuple[int, int, int],
    is_terminal: bool,
) -> int:
    actions: list[tuple[int | str, ...]]
    if is_terminal:
        # Opened by name, it becomes the new session's controlling terminal.
        actions = [(os.POSIX_SPAWN_OPEN, 0, os.ttyname(stdio[0]), os.O_RDWR, 0)]
        actions += [(os.POSIX_SPAWN_DUP2, 0, 1), (os.POSIX_SPAWN_DUP2, 0, 2)]
    else:
        actions = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(stdio)]
    return os.posix_spawn(
        program,
        argv if argv[0] else [b"-" + os.path.basename(program)],
        environment,
        file_actions=actions,
        setsid=True,
        setsigmask=(),
        setsigdef=_ALL_SIGNALS,
        scheduler=_USUAL_SCHEDULING,
    )


def _enter(account: Account, cwd: bytes) -> bytes:
    folder = cwd or account.start
    try:
        os.chdir(folder)
    except OSError as error:
        if cwd:
            raise RequestError(
                errors.INVALID_REQUEST, f"cwd {printable(cwd)}: {error.strerror}"
            ) from None
        return b"/"  # System accounts often have no home.
    return os.getcwdb() if cwd else folder


def _environment(account: Account, cwd: bytes, variables: list[bytes]) -> dict[bytes, bytes]:
    environment = {
        b"HOME": account.home,
        b"HOSTNAME": os.fsencode(os.uname().nodename),
        b"USER": account.name,
        b"LOGNAME": account.name,
        b"SHELL": account.shell,
        b"PWD": cwd,
        b"PATH": account.home.rstrip(b"/") + b"/.local/bin:" + _SYSTEM_PATH,
        b"LANG": b"C.UTF-8",
    }
    for variable in variables:
        name, _, value = variable.partition(b"=")
        environment[name] = value
    path = b"PATH=" + environment[b"PATH"]
    if path in variables and path not in account.variables:
        environment[logins.PATH_VARIABLE] = environment[b"PATH"]
    return environment


def _container_environment(account: Account, variables: list[bytes]) -> dict[bytes, bytes]:
    pairs = (each.partition(b"=") for each in variables)
    return {b"HOME": account.home, b"PATH": _SYSTEM_PATH} | {key: value for key, _, value in pairs}


def _find_program(name: bytes, search_path: bytes) -> bytes:
    """posix_spawnp would search the agent's PATH, and pay for a failed exec in each folder."""
    if b"/" in name:
        return name
    candidates = [(folder or b".") + b"/" + name for folder in search_path.split(b":")]
    for path in candidates:
        if os.access(path, os.X_OK) and not os.access(path + b"/", os.F_OK):
            return path
    if any(map(os.path.isfile, candidates)):
        raise CannotExecute(126, f"{printable(name)}: Permission denied")
    raise CannotExecute(127, f"{printable(name)}: command not found")


def _open_input(data: bytes) -> int:
    if not data:
        return os.open(b"/dev/null", os.O_RDONLY)
    fd = os.memfd_create("stdin")
    try:
        if os.pwrite(fd, data, 0) != len(data):
            raise OSError(errno.ENOMEM, "stdin")
    except OSError:
        os.close(fd)
        raise
    return fd
