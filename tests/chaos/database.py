"""A region's PostgreSQL on the bridge: one server, or a primary with a synchronous standby."""

import asyncio
import shutil
import time
from pathlib import Path

import asyncpg
from msgspec.structs import replace

from sandlot_cli.stack.host.files import make_folder
from sandlot_cli.stack.host.processes import FOLDER
from sandlot_cli.stack.up import postgres
from tests.chaos.hosts import NETWORK
from tests.prebuilt import copy_empty_cluster
from tests.stacks import eventually

# An event's own time is by a clock that may have jumped. The kernel's uptime cannot jump.
_NOTE_TRUE_TIMES = """
    CREATE SCHEMA chaos;
    CREATE TABLE chaos.appends (stream_id text, version integer, uptime_s float8);
    CREATE FUNCTION chaos.note() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS $$ BEGIN
        INSERT INTO chaos.appends SELECT new.stream_id, new.version,
            split_part(pg_read_file('/proc/uptime'), ' ', 1)::float8;
        RETURN NULL;
    END $$;
    CREATE TRIGGER note AFTER INSERT ON events FOR EACH ROW EXECUTE FUNCTION chaos.note()
"""


def postgres_on_the_bridge(folder):
    """A PostgreSQL that admits the bridge's hosts without a password."""
    cluster = copy_empty_cluster(folder / "postgres")
    program = postgres.prepare(cluster, folder / "socket")
    with (cluster / "pg_hba.conf").open("a") as access:
        access.write(f"host all,replication all {NETWORK} trust\n")
    return replace(program, argv=[*program.argv, "--listen_addresses=*"])


class Database:
    def __init__(self, site, folder, hosts):
        """A second host gets the standby."""
        program = postgres_on_the_bridge(folder)
        # PostgreSQL's user cannot enter this folder, so it gets no Unix socket.
        program.argv.append("--unix_socket_directories=")
        if len(hosts) > 1:
            program.argv.append("--synchronous_standby_names=*")
        folders = (program.folder, str(folder / "standby"))
        self.servers = [
            site.daemon(host, replace(program, folder=own, environ=site.clocks.for_postgres(host)))
            for host, own in zip(hosts, folders, strict=False)
        ]
        """The primary is first."""
        addresses = ",".join(each.address for each in hosts)
        self.url = f"postgresql://sandlot@{addresses}/sandlot?target_session_attrs=read-write"
        self.servers[0].start()
        if len(hosts) > 1:
            self._start_standby()

    def revive(self):
        for server in self.servers:
            server.revive()

    def fail_over(self):
        """Kills the primary and promotes the standby. The old primary's host gets the next one."""
        self._wait_for_standby()
        self.servers[0].kill()
        self.servers.reverse()
        assert self._as_superuser("fetchval", "SELECT pg_promote()")
        self._start_standby()

    def note_true_times(self):
        self._as_superuser("execute", _NOTE_TRUE_TIMES)

    def true_times(self):
        """When each event was inserted, by this process's clock, under its stream and version."""
        booted_at = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        rows = self._as_superuser("fetch", "SELECT * FROM chaos.appends")
        return {(stream_id, version): booted_at + uptime_s for stream_id, version, uptime_s in rows}

    @eventually
    def _start_standby(self):
        primary, standby = self.servers
        shutil.rmtree(folder := Path(standby.program.folder), ignore_errors=True)
        make_folder(folder, 0o700, standby.program.user)
        argv = [postgres.newest_program("pg_basebackup"), "--pgdata", FOLDER, "--no-sync"]
        argv += ["--host", primary.host.address, "--write-recovery-conf", "--checkpoint=fast"]
        code, output = replace(standby.program, argv=argv, environ={}).run()
        assert code == 0, output
        standby.start()

    @eventually
    def _wait_for_standby(self):
        self.revive()
        state = "SELECT true FROM pg_stat_replication WHERE state = 'streaming'"
        assert self._as_superuser("fetchval", state)

    def _as_superuser(self, method, query):
        async def ask():
            address = self.servers[0].host.address
            connection = await asyncpg.connect(host=address, user="postgres", database="sandlot")
            try:
                return await getattr(connection, method)(query)
            finally:
                await connection.close()

        return asyncio.run(ask())
