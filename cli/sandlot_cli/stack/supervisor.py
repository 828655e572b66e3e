"""The process that keeps a stack's programs running. Its argument is the data folder."""

import os
import resource
import signal
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import structlog
import tenacity

from sandlot_cli.stack.host.processes import STOP_GRACE_S, Process, Program
from sandlot_cli.stack.state import logs
from sandlot_cli.stack.state.data_folder import DataFolder
from sandlot_cli.stack.state.runtime import Roster, Runtime

log = structlog.get_logger()

# A process that lived this long is restarted at once, and a shorter life means backing off.
_STEADY_AFTER_S = 10
_ROTATE_EVERY_S = 2
_HOLD_POLL_S = 0.1
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class DiedEarly(Exception):
    pass


class Supervisor:
    def __init__(self, folder: DataFolder, runtime: Runtime) -> None:
        self._folder = folder
        self._runtime = runtime
        self._programs = runtime.plan()
        self._itself = Process.of("supervisor", os.getpid())
        self._latest: dict[str, Process] = {}
        self._early_deaths: Counter[str] = Counter()
        # Held from the check of `_stopping` until the new process is on the roster.
        self._starting = threading.Lock()
        self._stopping = False
        self._tls_files = runtime.tls_files()
        self._tls_version: object = None
        self._tls_problem = ""

    def run(self) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.default_int_handler)
        try:
            for program in self._programs:
                threading.Thread(target=self._keep_running, args=[program], daemon=True).start()
            while True:
                time.sleep(_ROTATE_EVERY_S)
                self._rotate_logs()
                self._follow_certificate()
        except KeyboardInterrupt:
            log.info("stopping")
        finally:
            for number in _STOP_SIGNALS:
                signal.signal(number, lambda *_: None)
            with self._starting:
                self._stopping = True
            for process in reversed(self._processes()):
                process.stop(STOP_GRACE_S)

    def _keep_running(self, program: Program) -> None:
        with_backoff = tenacity.Retrying(wait=tenacity.wait_exponential(0.1, max=5))
        while not self._stopping:
            with_backoff(self._run_once, program)

    def _run_once(self, program: Program) -> None:
        while self._runtime.is_held(program.name):
            time.sleep(_HOLD_POLL_S)
        with self._starting:
            if self._stopping:
                return
            try:
                with self._folder.log(program.name).open("ab") as output:
                    child = program.start(output)
            except OSError as error:
                self._early_deaths[program.name] += 1
                self._write_roster()
                log.error("could not start", name=program.name, error=str(error))
                raise
            self._latest[program.name] = Process.of(program.name, child.pid, program.stop_signal)
            self._write_roster()
        born = time.monotonic()
        code = child.wait()
        if self._stopping or self._runtime.is_held(program.name):
            return
        log.warning("a process died", name=program.name, pid=child.pid, exit_code=code)
        if time.monotonic() - born < _STEADY_AFTER_S:
            self._early_deaths[program.name] += 1
            raise DiedEarly

    def _processes(self) -> list[Process]:
        return [self._latest[each.name] for each in self._programs if each.name in self._latest]

    def _write_roster(self) -> None:
        roster = Roster(self._itself, self._processes(), dict(self._early_deaths))
        try:
            self._runtime.write_roster(roster)
        except OSError as error:
            # Raising would start a second copy of a process that is running.
            log.error("could not write the roster", error=str(error))

    def _follow_certificate(self) -> None:
        if self._tls_files is None:
            return
        from sandlot_cli.stack import api_certificate  # Most stacks need no cryptography here.

        try:
            if (version := api_certificate.version_of(self._tls_files)) != self._tls_version:
                api_certificate.publish(self._runtime, self._tls_files)
                self._tls_version, self._tls_problem = version, ""
        except Exception as error:  # No file of the operator's may stop the stack.
            if self._tls_problem != str(error):
                self._tls_problem = str(error)
                log.warning("keeping the present TLS certificate", why=str(error))

    def _rotate_logs(self) -> None:
        for path in self._folder.logs.glob("*.log"):
            try:
                logs.rotate(path)
            except OSError as error:
                log.warning("could not rotate", path=str(path), error=str(error))


def main() -> None:
    logs.write_to(sys.stderr)
    # A login shell's limit of 1,024 descriptors is too low for a hundred sandboxes.
    _, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(ceiling, 65536), ceiling))
    data_dir = Path(sys.argv[1])
    Supervisor(DataFolder(data_dir), Runtime(data_dir)).run()


if __name__ == "__main__":
    main()
