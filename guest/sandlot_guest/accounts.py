"""Looks users up in /etc/passwd and /etc/group.

The agent parses the files itself, because the C library would load NSS plug-ins from the user's
disk.
"""

import os
import stat
from collections.abc import Callable

from sandlot_guest import errors, protocol
from sandlot_guest.errors import RequestError, printable
from sandlot_guest.system_files import version

_DEFAULT_USER = b"user"
_PASSWD, _GROUP = b"/etc/passwd", b"/etc/group"
_MAX_TABLE_BYTES = 4 * 1024 * 1024


class Account:
    """Inside `with account:` the agent is that user, so the kernel checks each permission.

    The saved uid stays 0. That lets the agent switch back and stops the user from tracing it, and a
    child loses it on exec.
    """

    def __init__(self, name: bytes, uid: int, gid: int, home: bytes, shell: bytes) -> None:
        self.name = name
        self.uid = uid
        self.gid = gid
        self.home = home or b"/"
        self.shell = shell or b"/bin/sh"
        self.groups = [gid]
        # `start` is the default working folder, and `variables` are the template's NAME=VALUEs.
        self.start = self.home
        self.variables: list[bytes] = []

    def __enter__(self) -> None:
        os.setgroups(self.groups)
        os.setresgid(self.gid, self.gid, 0)
        os.setresuid(self.uid, self.uid, 0)

    def __exit__(self, *_: object) -> None:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)


class Accounts:
    def __init__(self, on_variables: Callable[[list[bytes]], None]) -> None:
        """`on_variables` gets the template's variables each time they are read."""
        self._on_variables = on_variables
        self._versions: object = None
        self._known: dict[bytes, Account] = {}
        self._group_names: dict[bytes, bytes] = {}
        self._user = self._folder = self._start_command = b""
        self._variables: list[bytes] = []

    def find(self, user: bytes) -> Account:
        """Takes `user` or `user:group`, by name or number.

        If that is empty, the account is the template's user, or else the one named `user`, or else
        root.
        """
        self._refresh()
        if user := user or self._user:
            account = self._known.get(user) or self._known.setdefault(user, self._resolve(user))
        else:
            account = self._known.get(_DEFAULT_USER) or self._known[b"root"]
        account.start, account.variables = self._folder or account.home, self._variables
        return account

    def absolute(self, account: Account, path: bytes, flags: int) -> bytes:
        """As in a shell, `~` is the account's home, and `~name` that of the user with this name."""
        first, slash, rest = path.partition(b"/")
        if first[:1] == b"~":
            named = self._known.get(first[1:]) if first[1:] else account
            if named and first[1:] in (b"", named.name):
                return (named.home.rstrip(b"/") + slash + rest) or b"/"
        return os.path.join(account.home if flags & protocol.FROM_HOME else account.start, path)

    def names_of(self, uid: int, gid: int) -> tuple[bytes, bytes]:
        """The user's and group's names as of the last `find`.

        An id without a name stays a number.
        """
        user, group = b"%d" % uid, b"%d" % gid
        owner = self._known.get(user)
        return owner.name if owner else user, self._group_names.get(group, group)

    def start_command(self) -> bytes:
        self._refresh()
        return self._start_command

    def _refresh(self) -> None:
        # Most guests have no defaults file, and `os.access` is cheaper than catching an exception.
        defaults = os.access(protocol.DEFAULTS_FILE, os.F_OK) and version(protocol.DEFAULTS_FILE)
        versions = (version(_PASSWD), version(_GROUP), defaults)
        if versions != self._versions:
            self._read_tables()
            self._user, self._folder, self._start_command, *self._variables = _read_defaults()
            self._on_variables(self._variables)
            self._versions = versions

    def _read_tables(self) -> None:
        self._known = _read_accounts()
        self._group_names = {row[2]: row[0] for row in _read_table(_GROUP, columns=4)}

    def _resolve(self, user: bytes) -> Account:
        """Resolves `user:group` or a bare uid.

        As in Docker, a uid without an entry gets group 0.
        """
        name, _, group = user.partition(b":")
        if not (like := self._known.get(name)):
            like = Account(name, _number(name, "user"), 0, b"/", b"")
        gids = {row[0]: row[2] for row in _read_table(_GROUP, columns=4)}
        gid = _number(gids.get(group, group), "group") if group else like.gid
        return Account(like.name, like.uid, gid, like.home, like.shell)


def _number(text: bytes, what: str) -> int:
    if not (text.isdigit() and len(text) <= 10 and int(text) < 2**32 - 1):
        raise RequestError(errors.INVALID_REQUEST, f"user: there is no {what} {printable(text)}")
    return int(text)


def _read_defaults() -> list[bytes]:
    content, mark = _read(protocol.DEFAULTS_FILE), protocol.DEFAULTS_FORMAT
    fields = content[len(mark) :].split(b"\0") if content.startswith(mark) else []
    return fields if len(fields) >= 3 else [b""] * 3


def _read_accounts() -> dict[bytes, Account]:
    known: dict[bytes, Account] = {}
    for name, _, uid, gid, _, home, shell in _read_table(_PASSWD, columns=7):
        if uid.isdigit() and gid.isdigit():
            account = known.setdefault(name, Account(name, int(uid), int(gid), home, shell))
            known.setdefault(uid, account)
    known.setdefault(b"root", Account(b"root", 0, 0, b"/", b""))
    for _, _, gid, members in _read_table(_GROUP, columns=4):
        for member in members.split(b","):
            if member in known and gid.isdigit():
                known[member].groups.append(int(gid))
    return known


def _read_table(path: bytes, columns: int) -> list[list[bytes]]:
    rows = [line.split(b":") for line in _read(path).splitlines()]
    return [row for row in rows if len(row) == columns]


def _read(path: bytes) -> bytes:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return b""
        with open(path, "rb") as file:
            return file.read(_MAX_TABLE_BYTES)
    except OSError:
        return b""
