"""The agent's entry point.

The agent is process 1, so it adopts orphans, and neither a signal nor the OOM killer ends it.
"""

import gc
import os
import select
import signal
from functools import partial

from sandlot_guest import linux, logins, page_reporting, protocol
from sandlot_guest.accounts import Accounts
from sandlot_guest.boot import boot
from sandlot_guest.commands.keep_awake import KeepAwake
from sandlot_guest.commands.table import Commands
from sandlot_guest.connection import DONE_FRAME, Connection
from sandlot_guest.disks import Volumes, grow_root
from sandlot_guest.files import folders, in_volume
from sandlot_guest.files.handlers import file_handlers
from sandlot_guest.files.watch import KeptWatches
from sandlot_guest.identity import Identity
from sandlot_guest.loop import Loop
from sandlot_guest.server import Server
from sandlot_guest.services import requests as services
from sandlot_guest.sessions.table import install_kernel_script
from sandlot_guest.trust import Trust
from sandlot_guest.tunnel import Tunnel
from sandlot_guest.unused import Unused
from sandlot_guest.usage import Sample

# What BusyBox's halt, poweroff and reboot send to process 1.
_SHUTDOWN_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM)


def main() -> None:
    with open(protocol.KERNEL_SCRIPT, "rb") as script:
        kernel_source = script.read()
    boot()
    page_reporting.turn_off()
    install_kernel_script(kernel_source)
    loop = Loop()
    trust = Trust()

    def use_template_variables(variables: list[bytes]) -> None:
        logins.set_template_variables(variables)
        trust.find_jdks_by(variables)

    accounts = Accounts(use_template_variables)
    keep_awake = KeepAwake()
    commands = Commands(loop, accounts, keep_awake, trust)
    identity = Identity()
    volumes = Volumes(accounts)
    watches = KeptWatches(loop)

    def prepare(connection: Connection, fields: list[bytes]) -> None:
        identity.prepare(connection, fields)
        commands.start_templates_command()

    _watch_signals(loop, commands, trust)
    server = Server(
        loop,
        {
            protocol.PREPARE: prepare,
            protocol.SYNC: _sync,
            protocol.FIND_UNUSED: Unused(volumes).find,
            protocol.REPORT_FREE_PAGES: page_reporting.serve,
            protocol.START: commands.start,
            protocol.START_IN_SESSION: commands.start_in_session,
            protocol.OPEN_SESSION: commands.sessions.open,
            protocol.LIST_SESSIONS: commands.sessions.describe_all,
            protocol.CLOSE_SESSION: commands.sessions.close,
            protocol.RESTART_CONTEXT: commands.sessions.restart_context,
            protocol.READ_REPORT: commands.sessions.read_report,
            protocol.ATTACH: commands.attach,
            protocol.SIGNAL: commands.signal,
            protocol.AWAIT_IDLE: keep_awake.await_idle,
            protocol.TRUST: trust.install,
            protocol.INPUT: commands.write_input,
            protocol.RESIZE: commands.resize,
            protocol.LIST_COMMANDS: commands.describe_all,
            protocol.WATCH_EXITS: commands.exits.watch,
            protocol.MEASURE: partial(Sample, loop),
            protocol.CONNECT: partial(Tunnel.begin, loop),
            protocol.KEEP_WATCH: folders.handler(accounts, watches.keep),
            protocol.TAKE_CHANGES: watches.take,
            protocol.MOUNT_VOLUME: volumes.mount,
            protocol.FLUSH_VOLUME: volumes.flush,
            protocol.GROW_DISK: grow_root,
            protocol.IN_SERVICE: partial(services.serve, commands),
            protocol.IN_VOLUME: partial(in_volume.serve, volumes, accounts),
            **file_handlers(loop, accounts),
        },
    )
    # Garbage collection writes to every object that it visits, which would unshare clones' memory.
    gc.freeze()
    server.announce()
    loop.run()


def _sync(connection: Connection, _fields: list[bytes]) -> None:
    os.sync()
    connection.send(DONE_FRAME)


def _watch_signals(loop: Loop, commands: Commands, trust: Trust) -> None:
    watched = (signal.SIGCHLD, *_SHUTDOWN_SIGNALS)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    fd = linux.signalfd(watched)

    def on_signal(_events: int) -> None:
        number, code, uid = linux.SIGNAL_INFO.unpack(os.read(fd, linux.SIGNAL_INFO.size))
        if number == signal.SIGCHLD:
            commands.reap()
            trust.look_for_new_jdks()
        # Check the sender, since a user can signal the agent while it acts as that user.
        elif code == linux.SI_USER and uid == 0:
            linux.power_off()

    loop.watch(fd, select.EPOLLIN, on_signal)
