"""`sandlot join`: a stack of only a worker and its snapshotter."""

import os
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Literal

import msgspec

from sandlot_cli.errors import CliError
from sandlot_cli.stack import logs
from sandlot_cli.stack.configuration import configure
from sandlot_cli.stack.files import write_file
from sandlot_cli.stack.invitation import Invitation
from sandlot_cli.stack.launch import Launch
from sandlot_cli.stack.packages import missing_packages
from sandlot_cli.stack.plan import Plan, Services
from sandlot_cli.stack.processes import Process
from sandlot_cli.stack.readiness import NotYet, Readiness, check_outside_nats
from sandlot_cli.stack.runtime import Summary


class _Working(msgspec.Struct):
    event: Literal["working"]
    vmm: str
    accelerator: str


class Join(Launch):
    def __init__(self, invitation: Invitation, data_dir: Path, listen: str) -> None:
        self._invitation = invitation
        environ = {
            "SANDLOT_PEER_STORES": invitation.peer_stores,
            **os.environ,
            "SANDLOT_REGION": invitation.region,
            "SANDLOT_WORKER_ID": invitation.worker_id,
            "SANDLOT_NATS_URL": invitation.nats_url,
            "SANDLOT_STORE_URL": invitation.store_url,
        }
        super().__init__(configure(data_dir, listen, environ=environ))
        self._log_start = 0
        # Under another name, the scheduler would disown every VM here.
        if (marker := self._folder.marker()) and marker.worker_id != invitation.worker_id:
            raise CliError(
                f"{data_dir} is the worker {marker.worker_id}'s, and this invitation is for "
                f"{invitation.worker_id}; choose another --data-dir"
            )

    def _missing_packages(self) -> list[str]:
        missing = missing_packages(self._configuration.outside)
        return [each for each in missing if each != "postgresql"]

    def _groundwork(self) -> AbstractContextManager[None]:
        """None, since only the scheduler can say which root certificate a guest is to trust."""
        return nullcontext()

    def _make_plan(self, listen: str, worker_id: str) -> Plan:
        invitation, variables = self._invitation, {}
        if invitation.nats_ca:
            path = write_file(self._runtime.path / "nats-ca.pem", invitation.nats_ca, 0o644)
            variables["SANDLOT_NATS_CA_FILE"] = str(path)
        services = Services(self._configuration, self._runtime, invitation.nats_url, variables)
        programs = services.of_worker(
            worker_id,
            invitation.worker_key,
            invitation.credentials,
            {"SANDLOT_WORKER_LISTEN": listen},
        )
        check_outside_nats(programs[0].environ, f"the invitation's server {invitation.nats_url}")
        with suppress(FileNotFoundError):
            # A rotation during the wait would take the awaited line away.
            logs.rotate(self._folder.log("worker"), logs.LIMIT_BYTES // 2)
            self._log_start = self._folder.log("worker").stat().st_size
        return Plan(programs, services_run_as_root=False)

    def _wait_and_announce(self, plan: Plan, supervisor: Process, url: str, worker_id: str) -> None:
        # Not the file `working`: it names no VMM, a killed worker leaves it behind,
        # and on a full disk it is never made.
        def working() -> _Working:
            with suppress(FileNotFoundError), self._folder.log("worker").open("rb") as log:
                log.seek(self._log_start)
                for line in log:
                    with suppress(ValueError, msgspec.DecodeError):
                        return msgspec.json.decode(line, type=_Working)
            raise NotYet("no scheduler has welcomed the worker")

        self._progress.step("Waiting for the scheduler and the first guest")
        worker = Readiness(self._folder, self._runtime, supervisor).insist(working)
        self._folder.note_joined()
        self._runtime.write_summary(
            Summary(self._invitation.nats_url, worker.vmm, worker.accelerator)
        )
        print(f"The worker {worker_id} has joined the region {self._invitation.region}.")

    def _rejoin(self) -> None:
        print(f"A stack is already running in {self._folder.path}.")
