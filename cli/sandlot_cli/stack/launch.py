"""`sandlot up`: readies the host, starts the supervisor, and waits until a create would succeed."""

import shlex
import signal
import sys
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import httpx

from sandlot_cli.errors import CliError
from sandlot_cli.stack import discovery, host, logs, ports, shutdown
from sandlot_cli.stack.beside import beside
from sandlot_cli.stack.configuration import Configuration
from sandlot_cli.stack.data_folder import DataFolder
from sandlot_cli.stack.packages import missing_packages
from sandlot_cli.stack.plan import Plan, make_plan, python_environ, region_key
from sandlot_cli.stack.processes import STOP_GRACE_S, Child, Process, Program
from sandlot_cli.stack.progress import Progress
from sandlot_cli.stack.readiness import Readiness, check_outside_nats
from sandlot_cli.stack.runtime import Runtime, Summary
from sandlot_shared.egress.authority import root_certificate
from sandlot_shared.settings import SettingsError
from sandlot_worker.machines import Groundwork

_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Launch:
    def __init__(self, configuration: Configuration) -> None:
        self._configuration = configuration
        self._folder = DataFolder(Path(configuration.host.data_dir))
        self._runtime = Runtime(self._folder.path)
        self._progress = Progress()

    def up(self, detach: bool, install_deps: bool) -> None:
        # Each of these must stop what has been started, as Ctrl-C does.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, signal.default_int_handler)
        self._folder.check_usable()
        try:
            self._folder.path.mkdir(0o711, parents=True, exist_ok=True)
            with self._folder.locked():
                if self._runtime.is_running() and self._runtime.summary():
                    self._rejoin()
                    return
                supervisor = self._start(install_deps)
        except (SettingsError, OSError) as error:
            raise CliError(str(error)) from None
        if not detach:
            self._attend(supervisor)

    def _rejoin(self) -> None:
        roster, summary = self._runtime.roster(), self._runtime.summary()
        assert roster and summary
        if not any(each.name == "api" for each in roster.processes):
            raise CliError(f"{self._folder.path} is a worker's, which has joined another stack")
        plan = Plan(self._runtime.plan(), services_run_as_root=False)
        api_key = self._folder.api_key.read_text()
        with _api(summary.url, api_key) as api:
            readiness = Readiness(self._folder, self._runtime, roster.supervisor)
            readiness.worker(api, plan.environ("worker")["SANDLOT_WORKER_ID"])
        print(f"Sandlot is already running at {summary.url}, with the settings it started with.")
        self._introduce(summary, api_key)

    def _start(self, install_deps: bool) -> Child:
        configuration, folder, runtime = self._configuration, self._folder, self._runtime
        host.ensure_packages(self._missing_packages(), install_deps, self._progress)
        has_orphans = runtime.path.exists()
        if has_orphans:
            self._progress.step("Stopping what an earlier run left behind")
            shutdown.stop_processes(runtime)
        address, port = self._listen_address()
        marker = folder.claim(configuration.outside.worker_id)
        host.ensure_image(configuration, self._progress)
        runtime.remove()
        runtime.create()
        supervisor = None
        try:
            worker_id = configuration.outside.worker_id or marker.worker_id
            listen = ports.join_address(address, port)
            with self._groundwork():
                plan = self._make_plan(listen, worker_id)
                self._progress.step(f"Starting {', '.join(each.name for each in plan.programs)}")
                child = self._start_supervisor(plan)
                supervisor = Process.of("supervisor", child.pid)
                self._wait_and_announce(plan, supervisor, url_of(address, port), worker_id)
        except BaseException:
            if supervisor:
                supervisor.stop(STOP_GRACE_S)
            if has_orphans:
                # Sandboxes may have outlived the earlier run, and the next `up` adopts them.
                shutdown.stop_processes(runtime)
            else:
                shutdown.take_down(folder.path)
            raise
        return child

    def _missing_packages(self) -> list[str]:
        return missing_packages(self._configuration.outside)

    def _groundwork(self) -> AbstractContextManager[None]:
        """A new volume and its first guest keep one CPU busy, and all else another."""
        logs.write_to(self._folder.log("supervisor").open("a"))
        key = region_key(self._configuration.outside, self._folder)
        groundwork = Groundwork(self._configuration.host, root_certificate(key))
        return beside(groundwork.lay, groundwork.give_up)

    def _make_plan(self, listen: str, worker_id: str) -> Plan:
        plan = make_plan(self._configuration, self._folder, self._runtime, listen, worker_id)
        if self._configuration.outside.nats_url:
            check_outside_nats(plan.environ("api"), "the server of SANDLOT_NATS_URL")
        return plan

    def _listen_address(self) -> tuple[str, int]:
        address, port = self._configuration.listen
        if port == 0:
            return address, ports.free_port(address)
        try:
            ports.check_free(address, port)
        except OSError as error:
            raise CliError(
                f"cannot listen on {ports.join_address(address, port)}: {ports.reason(error)}. "
                "Choose another --listen; port 0 picks a free one"
            ) from None
        return address, port

    def _start_supervisor(self, plan: Plan) -> Child:
        self._runtime.write_plan(plan.programs)
        argv = [sys.executable, "-P", "-m", "sandlot_cli.stack.supervisor", str(self._folder.path)]
        environ = python_environ(self._configuration.environ)
        with self._folder.log("supervisor").open("ab") as log:
            return Program(name="supervisor", argv=argv, environ=environ).start(log)

    def _wait_and_announce(self, plan: Plan, supervisor: Process, url: str, worker_id: str) -> None:
        readiness = Readiness(self._folder, self._runtime, supervisor)
        outside = self._configuration.outside.database_url is not None
        api_key = readiness.api_key(plan.environ("api"), outside, self._configuration.api_key)
        self._progress.step("Waiting for the worker and its first guest")
        with _api(url, api_key) as api:
            worker = readiness.warm_worker(api, worker_id)
        summary = Summary(url, worker.vmm, worker.accelerator, worker.choice_reason)
        self._runtime.write_summary(summary)
        print(f"Sandlot is ready at {url}, with its data in {self._folder.path}.")
        if plan.services_run_as_root:
            print(f"The api and the scheduler run as root: others cannot read {sys.prefix}.")
        print("Its console is at that address; `sandlot env` prints the key.")
        self._introduce(summary, api_key)

    def _introduce(self, summary: Summary, api_key: str) -> None:
        if summary.accelerator == "tcg":
            print(
                "The guests' CPU is emulated, without KVM: they are real VMs, but compute in them "
                "is 10 to 20 times slower."
            )
        data_dir = str(self._folder.path)
        stack = discovery.LocalStack(url=summary.url, api_key=api_key, data_dir=data_dir)
        if not discovery.publish(stack):
            print(
                "Your commands do not reach this stack by default. To point them at it:\n"
                f'  eval "$(sandlot env --data-dir {shlex.quote(data_dir)})"'
            )

    def _attend(self, supervisor: Child) -> None:
        code = 0
        with suppress(KeyboardInterrupt):
            print(f"Logs are in {self._folder.logs}. Ctrl-C stops the stack.", flush=True)
            code = supervisor.wait()
        with suppress(FileNotFoundError), self._folder.locked():
            # After a `down` from elsewhere, the folder may already have a newer stack.
            roster = self._runtime.roster()
            if code == 0 and roster and roster.supervisor.pid == supervisor.pid:
                shutdown.suspend_and_take_down(self._folder.path)
        if code:
            raise CliError(
                "the supervisor was killed; `sandlot up` takes over what it left, "
                "and `sandlot down` stops it"
            )


def refuse_joined_folder(configuration: Configuration) -> None:
    """A new database would know none of its sandboxes. An outside one may be the fleet's."""
    marker = DataFolder(Path(configuration.host.data_dir)).marker()
    if marker and marker.joined and not configuration.outside.database_url:
        raise CliError(
            f"{configuration.host.data_dir} is the worker {marker.worker_id}'s, which has joined "
            "another stack. Start it with `sandlot join`, or choose another --data-dir"
        )


def url_of(address: str, port: int) -> str:
    return f"http://{ports.join_address(_LOOPBACK_OF_WILDCARD.get(address, address), port)}"


def _api(url: str, api_key: str) -> httpx.Client:
    # The operator's proxy is not the way to this host.
    headers = {"Authorization": f"Bearer {api_key}"}
    return httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=10)
