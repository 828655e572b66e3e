"""`sandlot join`: a stack of only a worker and its snapshotter."""

import os
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Literal

import msgspec

from sandlot_cli.deploy.invitation import Invitation
from sandlot_cli.errors import CliError
from sandlot_cli.stack.configuration import configure
from sandlot_cli.stack.host.files import write_file
from sandlot_cli.stack.host.packages import missing_packages
from sandlot_cli.stack.host.processes import Process
from sandlot_cli.stack.state import logs
from sandlot_cli.stack.state.runtime import Summary
from sandlot_cli.stack.up.launch import Launch
from sandlot_cli.stack.up.plan import Plan, Services
from sandlot_cli.stack.up.readiness import NotReady, Readiness, check_external_nats
from sandlot_shared.store.config.revocations import stem_of

_INVITE_AGAIN = "ask for a new invitation"


class _Working(msgspec.Struct):
    event: Literal["working"]
    vmm: str
    accelerator: str


class _Revoked(msgspec.Struct):
    event: Literal["revoked"]


class Join(Launch):
    def __init__(self, invitation: Invitation, data_dir: Path, listen: str) -> None:
        self._invitation = invitation
        environ = {
            "SANDLOT_ALLOW_EMULATION": "false",
            "SANDLOT_PEER_STORES": invitation.peer_stores,
            **os.environ,
            "SANDLOT_REGION": invitation.region,
            "SANDLOT_WORKER_ID": invitation.worker_id,
            "SANDLOT_NATS_URL": invitation.nats_url,
            "SANDLOT_STORE_URL": invitation.store_url,
        }
        super().__init__(configure(data_dir, listen, environ=environ))
        self._log_start = 0
        # With another worker id, the scheduler would not recognise any of the VMs here. That
        # is right only for the successor of a revoked worker, whose VMs have been given up.
        marker = self._folder.marker()
        if marker and stem_of(marker.worker_id) != stem_of(invitation.worker_id):
            raise CliError(
                f"{data_dir} is the worker {marker.worker_id}'s, and this invitation is for "
                f"{invitation.worker_id}; choose another --data-dir"
            )

    def _require_intact_folder(self) -> None:
        """Checks nothing: a joined worker's database, key and store are all elsewhere."""

    def _missing_packages(self) -> list[str]:
        missing = missing_packages(self._configuration.external)
        return [each for each in missing if each != "postgresql"]

    def _prebuild(self) -> AbstractContextManager[None]:
        """Builds nothing ahead: only the scheduler knows the root certificate that guests trust."""
        return nullcontext()

    def _make_plan(self, listen: str, worker_id: str) -> Plan:
        invitation, variables = self._invitation, {}
        if invitation.nats_ca:
            path = write_file(self._runtime.path / "nats-ca.pem", invitation.nats_ca, 0o644)
            variables["SANDLOT_NATS_CA_FILE"] = str(path)
        services = Services(self._configuration, self._runtime, invitation.nats_url, variables)
        programs = services.worker_programs(
            worker_id,
            invitation.worker_key,
            invitation.credentials,
            {"SANDLOT_WORKER_LISTEN": listen},
        )
        check_external_nats(
            programs[0].environ,
            f"the invitation's server {invitation.nats_url}",
            f"check its address, and if the worker was forgotten or revoked, {_INVITE_AGAIN}",
        )
        with suppress(FileNotFoundError):
            # Rotate now, since a rotation during the wait could remove the line that we wait for.
            logs.rotate(self._folder.log("worker"), logs.LIMIT_BYTES // 2)
            self._log_start = self._folder.log("worker").stat().st_size
        return Plan(programs)

    def _wait_and_announce(
        self, plan: Plan, supervisor: Process, listen: tuple[str, int], worker_id: str
    ) -> None:
        # Read the log rather than the status file `working`. That file names no VMM, a killed
        # worker leaves it behind, and on a full disk it is never written.
        def working() -> _Working:
            with suppress(FileNotFoundError), self._folder.log("worker").open("rb") as log:
                log.seek(self._log_start)
                for line in log:
                    with suppress(ValueError, msgspec.DecodeError):
                        return msgspec.json.decode(line, type=_Working)
                    with suppress(ValueError, msgspec.DecodeError):
                        msgspec.json.decode(line, type=_Revoked)
                        raise CliError(f"the worker {worker_id} is revoked; {_INVITE_AGAIN}")
            raise NotReady("no scheduler has answered the worker")

        self._progress.step("Waiting for the scheduler and the first guest")
        worker = Readiness(self._folder, self._runtime, supervisor).wait_for(working)
        self._folder.note_joined()
        self._runtime.write_summary(
            Summary(self._invitation.nats_url, worker.vmm, worker.accelerator)
        )
        print(f"The worker {worker_id} has joined the region {self._invitation.region}.")

    def _report_already_running(self) -> None:
        print(f"A stack is already running in {self._folder.path}.")
