"""A wall clock for each host, which a fault can step as NTP or an operator would.

A clock is a file with an offset in seconds. PostgreSQL reads it through libfaketime. Our services
read it in `in_services/`, because Debian 12's libfaketime breaks Python's `time.sleep`.
"""

import sysconfig
from contextlib import contextmanager

_LIBFAKETIME = f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}/faketime/libfaketime.so.1"


class Clocks:
    def __init__(self, folder):
        """PostgreSQL's user must be able to read `folder`."""
        self._folder = folder

    def for_service(self, host):
        return {"SANDLOT_CHAOS_CLOCK": str(self._file(host))}

    def for_postgres(self, host):
        return {
            "LD_PRELOAD": _LIBFAKETIME,
            "FAKETIME_TIMESTAMP_FILE": str(self._file(host)),
            "FAKETIME_CACHE_DURATION": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "NO_FAKE_STAT": "1",
        }

    @contextmanager
    def stepped(self, hosts, seconds):
        """The clocks jump by `seconds`, and jump back at the end of the block."""
        for host in hosts:
            self._set(host, seconds)
        try:
            yield
        finally:
            for host in hosts:
                self._set(host, 0)

    def _file(self, host):
        if not (path := self._folder / host.name).exists():
            self._set(host, 0)
        return path

    def _set(self, host, seconds):
        (draft := self._folder / f"{host.name}.new").write_text(f"{seconds:+d}\n")
        draft.chmod(0o644)
        draft.replace(self._folder / host.name)
