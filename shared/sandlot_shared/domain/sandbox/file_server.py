"""The VM that serves a volume's files while no sandbox writes to that volume.

The host never parses a volume, so a guest must. A file server has a sandbox's decider, and with it
placement, fetches, commits, failover and the idle timer that ends it. Its id has a kind of its own,
by which every list and history leaves it out, and no caller can name it.

A change is acknowledged only once it is committed. So a file server holds nothing that must be
kept, and its volume takes the lease from it whenever a sandbox wants that.
"""

from sandlot_shared.domain.events import DeleteOptions, Spec, Timers, Volume
from sandlot_shared.domain.id_kinds import is_file_server
from sandlot_shared.domain.sandbox import commands
from sandlot_shared.domain.sandbox.draft import SandboxDraft
from sandlot_shared.domain.sandbox.requests import request
from sandlot_shared.domain.volume.state import mount_of
from sandlot_shared.protocol.wire import DEFAULT_TEMPLATE

# Short, since it takes a place in its tenant's quota that a sandbox may be waiting for.
IDLE_TIMEOUT_S = 10
# Shorter than the minute for which clients wait.
_QUEUE_TIMEOUT_S = 40


def spec_for(volume: Volume, read_only: bool) -> Spec:
    """It has the default size, so that it comes from the warm pool."""
    return Spec(
        template=DEFAULT_TEMPLATE,
        name=reader_name(volume) if read_only else None,
        queue_timeout_s=_QUEUE_TIMEOUT_S,
        timers=Timers(idle_timeout_s=IDLE_TIMEOUT_S, on_idle="delete"),
        volumes=(mount_of(volume, "/mnt/volume", read_only),),
    )


def reader_name(volume: Volume) -> str:
    """Names are unique, so a version gets one reader. No sandbox's name has an `@`."""
    return f"{volume.id}@{volume.version}"


def delete_if_stopped(draft: SandboxDraft) -> None:
    """One that has failed, or was paused or suspended, never comes back to take the lease again."""
    server = draft.state
    if is_file_server(server.id) and not (server.state in ("creating", "running") or server.ending):
        options = DeleteOptions(commit=False)
        request(draft, commands.Request("delete", draft.new_operation_id(), None, options))
