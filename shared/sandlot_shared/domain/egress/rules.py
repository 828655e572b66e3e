"""Evaluates a network policy for one host and port."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network

from sandlot_shared.domain.egress.entries import LIST_MARK, WEB_PORTS, Entry, Host, parse_entry
from sandlot_shared.protocol.wire import Denial, Injection, NetworkPolicy

HostLists = Mapping[str, Sequence[str]]

_parsed = lru_cache(32 * 1024)(parse_entry)


class Rules:
    """A normalized policy, indexed for lookups."""

    def __init__(self, policy: NetworkPolicy, lists: HostLists) -> None:
        self.mode = policy.mode or "none"
        self._allow_wins = policy.allow_wins
        self._deny = _Entries(policy.deny, lists)
        self._passthrough = _Entries(policy.passthrough, lists)
        self._allow = _Entries((*policy.allow, *policy.passthrough), lists)
        self._inject = [(parse_entry(each.host), each) for each in policy.inject]
        # If a deny list has been deleted, nobody knows what it held, so everything is denied.
        self._missing = [each for each in policy.deny if _is_missing(each, lists)]
        self.denies_names = bool(self._deny.names)

    def denial(self, host: Host, port: int | None) -> Denial | None:
        """Why the connection is denied, or None. Without a port, it is allowed if any port is."""
        if denial := self.explicit_denial(host, port):
            return denial
        if self.mode == "public" or _allows(self._allow, host, port):
            return None
        usual = port is None or (port in WEB_PORTS and isinstance(host, str))
        entry = str(host) if usual else f"{host}:{port}"
        rule = "the network mode is none" if self.mode == "none" else "no allow entry matches"
        return Denial(str(host), port, rule, allow=entry)

    def explicit_denial(self, host: Host, port: int | None) -> Denial | None:
        if self._allow_wins and _allows(self._allow, host, port):
            return None
        if self._missing:
            return Denial(str(host), port, f"the deny list {self._missing[0]} no longer exists")
        for entry, written in self._deny.covering(host):
            if entry.port in (None, port):
                return Denial(str(host), port, f"deny {written}")
        return None

    def is_passthrough(self, host: Host, port: int) -> bool:
        """Whether the gateway relays the connection without intercepting TLS."""
        if self.injections(host, port):
            return False
        return self.mode == "public" or _allows(self._passthrough, host, port)

    def injections(self, host: Host, port: int) -> list[Injection]:
        return [
            injection
            for entry, injection in self._inject
            if entry.hosts == host and entry.port in (None, port)
        ]

    def names_on(self, port: int) -> list[str]:
        """The host names, without wildcards, that an entry allows on exactly this port."""
        return [
            name
            for name, entries in self._allow.names.items()
            if "*" not in name and any(entry.port == port for entry, _ in entries)
        ]


def lists_in(policy: NetworkPolicy) -> set[str]:
    written = map(str.strip, (*policy.allow, *policy.deny, *policy.passthrough))
    return {each[1:] for each in written if each.startswith(LIST_MARK)}


def _allows(entries: "_Entries", host: Host, port: int | None) -> bool:
    usual = port in WEB_PORTS or isinstance(host, IPv4Address)
    return any(
        port in (None, entry.port) or (usual and entry.port is None)
        for entry, _ in entries.covering(host)
    )


def _is_missing(written: str, lists: HostLists) -> bool:
    return written.startswith(LIST_MARK) and written[1:] not in lists


class _Entries:
    """A policy's entries, each with the text by which the policy names it.

    They are indexed, because a list can hold thousands.
    """

    def __init__(self, written: Iterable[str], lists: HostLists) -> None:
        self.names: dict[str, list[tuple[Entry, str]]] = {}
        self._ranges: list[tuple[IPv4Network, tuple[Entry, str]]] = []
        for each in written:
            for text in lists.get(each[1:], ()) if each.startswith(LIST_MARK) else (each,):
                if isinstance((entry := _parsed(text)).hosts, str):
                    self.names.setdefault(entry.hosts, []).append((entry, each))
                else:
                    self._ranges.append((entry.hosts, (entry, each)))

    def covering(self, host: Host) -> list[tuple[Entry, str]]:
        if isinstance(host, IPv4Address):
            return [each for network, each in self._ranges if host in network]
        wildcards = (f"*{host[at:]}" for at, letter in enumerate(host) if letter == ".")
        return [each for key in (host, *wildcards) for each in self.names.get(key, ())]
