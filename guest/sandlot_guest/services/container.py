"""A running container, which the agent enters by itself: `docker exec` takes many times as long."""

import fcntl
import os
import resource
import signal
from contextlib import suppress
from typing import Any, NoReturn

from sandlot_guest import errors, linux
from sandlot_guest.accounts import Account, Accounts
from sandlot_guest.cgroups import NestedTree
from sandlot_guest.errors import printable
from sandlot_guest.files.chroot import Chroot

_NAMESPACES = linux.CLONE_NEWNS | linux.CLONE_NEWNET | linux.CLONE_NEWUTS | linux.CLONE_NEWIPC
_TIOCSCTTY = 0x540E
_MAX_FD = 2**31 - 1
_MAX_CAPABILITIES = 64


class Container(Chroot):
    """Inside `with container:` the agent has the container's root, so every path and every symlink
    resolves there. Such blocks may nest.

    `process` is the part of the OCI runtime's configuration that describes its main process.
    """

    def __init__(
        self, service: bytes, container_id: str, pid: int, user: bytes, process: Any
    ) -> None:
        self.service = service
        self._process = process
        self._fds: list[int] = []
        try:
            self._fds.append(os.pidfd_open(pid))
            self._fds.append(os.open(f"/proc/{pid}/root", os.O_PATH))
            self.cgroup = _field(f"/proc/{pid}/cgroup", "0::")
            self._capabilities = int(_field(f"/proc/{pid}/status", "CapBnd:"), 16)
            if container_id not in self.cgroup:
                raise ProcessLookupError  # Another process has its pid by now.
        except OSError:
            self.close()
            raise
        self._pidfd, root = self._fds
        super().__init__(root)
        self.accounts = _ContainerAccounts(self, user, process)

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())

    def start(
        self,
        tree: NestedTree,
        account: Account,
        program: bytes,
        argv: list[bytes],
        environment: dict[bytes, bytes],
        folder: bytes,
        stdio: tuple[int, int, int],
    ) -> int:
        """Returns the pid of a child in the container. Call it as root.

        The agent does not wait for the exec, which the container's limits could hold up. So the
        child itself reports a failure, as a shell would.
        """
        own_pidfd = os.pidfd_open(os.getpid())
        try:
            linux.set_namespaces(self._pidfd, linux.CLONE_NEWPID)
            if (pid := os.fork()) == 0:
                self._become(tree, account, program, argv, environment, folder, stdio)
        finally:
            linux.set_namespaces(own_pidfd, linux.CLONE_NEWPID)
            os.close(own_pidfd)
        # The child joins too, before it can fork. This is for a signal that comes before that.
        with suppress(OSError):
            tree.add(pid)
        return pid

    def _become(
        self,
        tree: NestedTree,
        account: Account,
        program: bytes,
        argv: list[bytes],
        environment: dict[bytes, bytes],
        folder: bytes,
        stdio: tuple[int, int, int],
    ) -> NoReturn:
        exit_code = 126
        try:
            for number, fd in enumerate(stdio):
                os.dup2(fd, number)
            tree.add(0)
            linux.set_namespaces(self._pidfd, _NAMESPACES)
            # Programs add their cgroup's path to /sys/fs/cgroup to find their limits. With a path
            # of `/`, they find the container's.
            linux.unshare(linux.CLONE_NEWCGROUP)
            os.closerange(3, _MAX_FD)
            os.setsid()
            if os.isatty(0):
                fcntl.ioctl(0, _TIOCSCTTY, 0)
            self._confine(account)
            os.chdir(folder)
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
            for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            os.execve(program, argv, environment)
        except OSError as error:
            exit_code = errors.EXIT_CODES.get(error.errno, exit_code)
            os.write(2, f"{printable(argv[0])}: {error.strerror}\n".encode())
        finally:
            os._exit(exit_code)

    def _confine(self, account: Account) -> None:
        for limit in self._process.get("rlimits", ()):
            if hasattr(resource, limit["type"]):
                # The runtime's "unlimited" is the largest unsigned number, and Python's is -1.
                soft, hard = (limit[key] if limit[key] < 2**63 else -1 for key in ("soft", "hard"))
                resource.setrlimit(getattr(resource, limit["type"]), (soft, hard))
        # An exec gives root the capabilities that are left in this set, and other users none.
        for number in range(_MAX_CAPABILITIES):
            if not self._capabilities >> number & 1 and not linux.drop_capability(number):
                break
        if self._process.get("noNewPrivileges"):
            linux.forbid_new_privileges()
        os.setgroups(account.groups)
        os.setresgid(account.gid, account.gid, account.gid)
        os.setresuid(account.uid, account.uid, account.uid)


class _ContainerAccounts(Accounts):
    """The container's users, with its own user, folder and variables as the defaults."""

    def __init__(self, container: Container, user: bytes, process: Any) -> None:
        super().__init__(on_variables=lambda _: None)
        self._container = container
        self._user, self._folder = user or b"root", process["cwd"].encode()
        self._variables = [each.encode() for each in process.get("env", ())]
        self._own_groups: list[int] = process["user"].get("additionalGids", [])

    def find(self, user: bytes) -> Account:
        with self._container:
            account = super().find(user)
        if not user:
            # These include the service's `group_add`.
            account.groups = [account.gid, *(set(self._own_groups) - {account.gid})]
        return account

    def _refresh(self) -> None:
        self._read_tables()


def _field(path: str, prefix: str) -> str:
    with open(path, "rb") as file:
        lines = file.read().decode(errors="replace").splitlines()
    return next(line.removeprefix(prefix) for line in lines if line.startswith(prefix))
