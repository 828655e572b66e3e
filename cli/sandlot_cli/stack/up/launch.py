"""`sandlot up`: readies the host, starts the supervisor, and waits until a create would succeed."""

import shlex
import signal
import sys
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import httpx

from sandlot._http.transport import tls_context
from sandlot_cli.errors import CliError
from sandlot_cli.output import warn
from sandlot_cli.stack import api_certificate
from sandlot_cli.stack.configuration import Configuration
from sandlot_cli.stack.down import shutdown
from sandlot_cli.stack.host import ports, prepare
from sandlot_cli.stack.host.packages import missing_packages
from sandlot_cli.stack.host.processes import STOP_GRACE_S, Child, Process, Program
from sandlot_cli.stack.progress import Progress
from sandlot_cli.stack.state import discovery, logs
from sandlot_cli.stack.state.data_folder import DataFolder
from sandlot_cli.stack.state.integrity import require_intact
from sandlot_cli.stack.state.runtime import Runtime, Summary, TlsFiles
from sandlot_cli.stack.up.plan import Plan, make_plan, python_environ, region_key
from sandlot_cli.stack.up.readiness import (
    Readiness,
    check_external_nats,
    own_api,
    readiness_problem,
)
from sandlot_cli.stack.up.threads import run_in_thread
from sandlot_shared.runtime.authority import root_certificate
from sandlot_shared.runtime.settings import SettingsError
from sandlot_worker.microvm.prebuild import Prebuild

_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Launch:
    """Starts one stack. `Join` overrides the steps that differ for a host with only a worker."""

    def __init__(self, configuration: Configuration) -> None:
        self._configuration = configuration
        self._folder = DataFolder(Path(configuration.host.data_dir))
        self._runtime = Runtime(self._folder.path)
        self._progress = Progress()

    def up(self, detach: bool, install_deps: bool) -> None:
        # Treat these signals like Ctrl-C, so that each of them stops what has been started.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, signal.default_int_handler)
        self._folder.check_usable()
        try:
            self._folder.path.mkdir(0o711, parents=True, exist_ok=True)
            with self._folder.locked():
                if self._runtime.is_running() and self._runtime.summary():
                    self._report_already_running()
                    return
                supervisor = self._start(install_deps)
        except (SettingsError, OSError) as error:
            raise CliError(str(error)) from None
        if not detach:
            self._run_in_foreground(supervisor)

    def _report_already_running(self) -> None:
        roster, summary = self._runtime.roster(), self._runtime.summary()
        assert roster and summary
        if not any(each.name == "api" for each in roster.processes):
            raise CliError(f"{self._folder.path} is a worker's, which has joined another stack")
        plan = Plan(self._runtime.plan())
        api_key = self._folder.api_key.read_text()
        with own_api(summary.own_url, api_key) as api:
            readiness = Readiness(self._folder, self._runtime, roster.supervisor)
            readiness.worker(api, plan.environ("worker")["SANDLOT_WORKER_ID"])
        print(f"Sandlot is already running at {summary.url}, with the settings it started with.")
        self._publish_connection(summary, api_key)

    def _start(self, install_deps: bool) -> Child:
        configuration, folder, runtime = self._configuration, self._folder, self._runtime
        self._require_intact_folder()
        prepare.ensure_packages(self._missing_packages(), install_deps, self._progress)
        has_orphans = runtime.path.exists()
        if has_orphans:
            self._progress.step("Stopping what an earlier run left behind")
            shutdown.stop_processes(runtime)
        address, port = listen_address(configuration)
        marker = folder.claim(configuration.external.worker_id)
        prepare.ensure_image(configuration, self._progress)
        runtime.remove()
        runtime.create()
        supervisor = None
        try:
            worker_id = configuration.external.worker_id or marker.worker_id
            listen = ports.join_address(address, port)
            with self._prebuild():
                plan = self._make_plan(listen, worker_id)
                self._progress.step(f"Starting {', '.join(each.name for each in plan.programs)}")
                child = self._start_supervisor(plan)
                supervisor = Process.of("supervisor", child.pid)
                self._wait_and_announce(plan, supervisor, (address, port), worker_id)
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

    def _require_intact_folder(self) -> None:
        require_intact(self._folder, self._configuration)

    def _missing_packages(self) -> list[str]:
        return missing_packages(self._configuration.external)

    def _prebuild(self) -> AbstractContextManager[None]:
        """Prepares the datastore and the first guest in a thread, while the servers start."""
        logs.write_to(self._folder.log("supervisor").open("a"))
        key = region_key(self._configuration.external, self._folder)
        prebuild = Prebuild(self._configuration.host, root_certificate(key))
        return run_in_thread(prebuild.run, prebuild.cancel)

    def _make_plan(self, listen: str, worker_id: str) -> Plan:
        plan = make_plan(self._configuration, self._folder, self._runtime, listen, worker_id)
        if self._configuration.external.nats_url:
            check_external_nats(plan.environ("api"), "the server of SANDLOT_NATS_URL")
        return plan

    def _start_supervisor(self, plan: Plan) -> Child:
        self._runtime.write_plan(plan.programs)
        argv = [sys.executable, "-P", "-m", "sandlot_cli.stack.supervisor", str(self._folder.path)]
        environ = python_environ(self._configuration.environ)
        with self._folder.log("supervisor").open("ab") as log:
            return Program(name="supervisor", argv=argv, environ=environ).start(log)

    def _wait_and_announce(
        self, plan: Plan, supervisor: Process, listen: tuple[str, int], worker_id: str
    ) -> None:
        tls = self._configuration.external.tls
        url, direct_url = url_of(*listen, tls), _direct_url(*listen, tls)
        readiness = Readiness(self._folder, self._runtime, supervisor)
        api_key = readiness.api_key(plan.environ("api"), self._configuration)
        self._progress.step("Waiting for the worker and its first guest")
        with own_api(direct_url, api_key) as api:
            worker = readiness.warm_worker(api, worker_id)
            trouble = readiness_problem(api)
        summary = Summary(url, worker.vmm, worker.accelerator, worker.choice_reason, direct_url)
        self._runtime.write_summary(summary)
        self._folder.note_store(is_elsewhere="SANDLOT_STORE_URL" in self._configuration.environ)
        print(f"Sandlot is ready at {url}, with its data in {self._folder.path}.")
        if tls:
            _warn_if_unverified(url, self._runtime.ca_file)
        if trouble:
            warn(f"it runs, but {trouble}")
        print("Its console is at that address; `sandlot env` prints the key.")
        self._publish_connection(summary, api_key)

    def _publish_connection(self, summary: Summary, api_key: str) -> None:
        if summary.accelerator == "tcg":
            print(
                "The guests' CPU is emulated, without KVM: they are real VMs, but compute in them "
                "is 10 to 20 times slower, and emulation is no security boundary."
            )
        data_dir = str(self._folder.path)
        stack = discovery.LocalStack(url=summary.url, api_key=api_key, data_dir=data_dir)
        if self._runtime.ca_file.exists():
            stack.ca_file = str(self._runtime.ca_file)
        if not discovery.publish(stack):
            print(
                "Your commands do not reach this stack by default. To point them at it:\n"
                f'  eval "$(sandlot env --data-dir {shlex.quote(data_dir)})"'
            )

    def _run_in_foreground(self, supervisor: Child) -> None:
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
    """Refuses to start a full stack in a joined worker's folder.

    A new database would know none of its sandboxes. An external one is allowed, since it may be the
    fleet's.
    """
    marker = DataFolder(Path(configuration.host.data_dir)).marker()
    if marker and marker.joined and not configuration.external.database_url:
        raise CliError(
            f"{configuration.host.data_dir} is the worker {marker.worker_id}'s, which has joined "
            "another stack. Start it with `sandlot join`, or choose another --data-dir"
        )


def listen_address(configuration: Configuration) -> tuple[str, int]:
    address, port = configuration.listen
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


def url_of(address: str, port: int, tls: TlsFiles | None) -> str:
    """The URL for this host's users. With TLS, its host is one that the certificate covers."""
    if tls:
        address = api_certificate.host_in_url(tls, _LOOPBACK_OF_WILDCARD.get(address, address))
    return _direct_url(address, port, tls)


def _direct_url(address: str, port: int, tls: TlsFiles | None) -> str:
    host = _LOOPBACK_OF_WILDCARD.get(address, address)
    return f"{'https' if tls else 'http'}://{ports.join_address(host, port)}"


def _warn_if_unverified(url: str, ca_file: Path) -> None:
    context = tls_context("https", str(ca_file))
    try:
        httpx.get(f"{url}/healthz", verify=context, trust_env=False, timeout=10)
    except httpx.TransportError as error:
        warn(
            f"this host's CLI and SDK cannot use {url} ({error}). The certificate must name a host "
            "that leads to the api, and --tls-ca must be what signed it"
        )
