"""Runs a build's actions in the guest, through its agent."""

import itertools

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_worker.builds import plan
from sandlot_worker.builds.context import Context
from sandlot_worker.builds.guest import Guest, new_folder
from sandlot_worker.builds.log import BuildLog
from sandlot_worker.microvm.host.blocking import in_thread


class StepExecutor:
    def __init__(self, guest: Guest, log: BuildLog, context: Context | None) -> None:
        self._guest = guest
        self._log = log
        self._context = context

    async def execute(self, action: plan.Action) -> None:
        match action:
            case plan.Run():
                options = {"user": action.user, "cwd": action.cwd, "env": action.env}
                end = await self._guest.run(self._log, argv=action.argv, **options)
                if end.exit_code:
                    how = "ran out of memory" if end.outcome == "out_of_memory" else "exited"
                    raise Failed(Cause.BUILD_FAILED, f"it {how} with {end.exit_code}")
            case plan.MakeFolder():
                await self._guest.make_folder(action.path, action.owner)
            case plan.Copy():
                assert self._context is not None
                exists = await self._guest.is_folder(action.destination)
                into = exists or action.destination.endswith(("/", "/."))
                chosen = await in_thread(self._context.chosen, action, into)
                # An existing folder keeps its mode and its owner.
                chosen = [each for each in chosen if not (exists and each[0] == action.destination)]
                owner = await self._guest.resolve_owner(action.owner or "0", own_group=False)
                pieces = self._context.pieces(chosen, action.mode, owner)
                folder = action.destination.removesuffix("/.").rstrip("/")
                if not exists and any(path.startswith(f"{folder}/") for path, _ in chosen):
                    pieces = itertools.chain([new_folder(folder, owner)], pieces)
                await self._guest.write_tree(pieces)
