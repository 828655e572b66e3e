"""Compares network policies and public ports with a tenant's ceiling, and narrows them to it."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from ipaddress import IPv4Network

from msgspec.structs import replace

from sandlot_shared.domain.egress.entries import LIST_MARK, WEB_PORTS, Entry, parse_entry
from sandlot_shared.domain.egress.rules import HostLists, Rules
from sandlot_shared.domain.egress.validation import normalize_policy
from sandlot_shared.domain.errors import Code, RequestError
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.wire import Ceiling, NetworkPolicy

# E2B's code interpreter runs any code, so `EVERY_PORT` does not include its port.
INTERPRETER_PORT = 49999

_MODES = ("none", "allowlist", "public")
_ENTRIES_SHOWN = 20

_Hosts = str | IPv4Network


def normalize_ceiling(ceiling: Ceiling, lists: HostLists) -> Ceiling:
    """Raises `RequestError` for an invalid one."""
    allow, ports = ceiling.allow, ceiling.public_ports
    if allow is not None:
        if ceiling.mode != "allowlist":
            raise RequestError(Code.INVALID_REQUEST, "allow: goes only with the mode allowlist")
        allow = normalize_policy(NetworkPolicy(allow=allow), lists).allow
    is_any_port = ports is None or wire.EVERY_PORT in ports
    return replace(
        ceiling, allow=allow, public_ports=None if is_any_port else sorted(set(ports or ()))
    )


class Bounds:
    """A normalized ceiling, with the host lists that it and the policies may name."""

    def __init__(self, ceiling: Ceiling, lists: HostLists) -> None:
        self.ceiling = ceiling
        self.lists = lists
        self._ports_of: dict[_Hosts, set[int | None]] = {}
        for entry in self._expand(ceiling.allow or ()):
            self._ports_of.setdefault(entry.hosts, set()).add(entry.port)

    def check_network(self, policy: NetworkPolicy, place: str = "") -> None:
        """`policy` is normalized. `place` is the prefix of field names in the error's message."""
        if self._is_mode_too_wide(policy):
            raise _refusal(f"{place}mode", str(policy.mode), f"the mode {self.ceiling.mode}")
        for field in ("allow", "passthrough"):
            for written in getattr(policy, field):
                if not self._admits(written):
                    allow = self.ceiling.allow or ()
                    shown = ", ".join(allow[:_ENTRIES_SHOWN]) or "no host"
                    more = ", ..." * (len(allow) > _ENTRIES_SHOWN)
                    raise _refusal(f"{place}{field}", written, shown + more)

    def check_ports(self, ports: Sequence[int]) -> None:
        if (allowed := self.ceiling.public_ports) is None:
            return
        for port in ports:
            if port not in allowed:
                wanted = "every port" if port == wire.EVERY_PORT else str(port)
                shown = ", ".join(map(str, allowed)) or "no public port"
                raise _refusal("public_ports", wanted, shown)

    def narrow_network(self, policy: NetworkPolicy) -> NetworkPolicy:
        """What both allow. A policy within the ceiling is returned as it is."""
        with suppress(RequestError):
            self.check_network(policy)
            return policy
        if self.ceiling.mode == "none" or self.ceiling.allow is None:
            return wire.NO_NETWORK
        if policy.mode == "public":
            # The entries of `allow` were exceptions to `deny`. The ceiling's must not become such.
            narrowed = NetworkPolicy("allowlist", self.ceiling.allow, policy.deny)
        else:
            allow, passthrough = self._common(policy.allow), self._common(policy.passthrough)
            narrowed = replace(policy, allow=allow, passthrough=passthrough)
        rules = Rules(narrowed, self.lists)
        hosts = ((each, parse_entry(each.host)) for each in policy.inject)
        inject = tuple(each for each, to in hosts if not rules.denial(str(to.hosts), to.port))
        return replace(narrowed, inject=inject)

    def narrow_ports(self, ports: Sequence[int]) -> tuple[int, ...]:
        if (allowed := self.ceiling.public_ports) is None:
            return tuple(ports)
        is_every = wire.EVERY_PORT in ports
        return tuple(e for e in allowed if e in ports or (is_every and e != INTERPRETER_PORT))

    def _is_mode_too_wide(self, policy: NetworkPolicy) -> bool:
        return _MODES.index(policy.mode or "none") > _MODES.index(self.ceiling.mode)

    def _admits(self, written: str) -> bool:
        if self.ceiling.allow is None or written in self.ceiling.allow:
            return True
        return all(self._within(entry) == [entry] for entry in self._expand([written]))

    def _within(self, entry: Entry) -> list[Entry]:
        """The entry, with only those ports that the ceiling allows for all of its hosts."""
        offered = {port for each in _wider(entry.hosts) for port in self._ports_of.get(each, ())}
        return _on_ports(entry, offered)

    def _common(self, written: Iterable[str]) -> tuple[str, ...]:
        """A policy has room for only so many entries. Dropping the rest allows less, not more."""
        kept: list[str] = []
        parts: list[Entry] = []
        cut: dict[_Hosts, set[int | None]] = {}
        for each in written:
            if self._admits(each):
                kept.append(each)
                continue
            for entry in self._expand([each]):
                parts += self._within(entry)
                cut.setdefault(entry.hosts, set()).add(entry.port)
        # An entry that is wider than some of the ceiling's is replaced by those.
        for entry in self._expand(self.ceiling.allow or ()):
            parts += _on_ports(entry, {p for e in _wider(entry.hosts) for p in cut.get(e, ())})
        return tuple(dict.fromkeys([*kept, *map(str, parts)]))[: wire.MAX_ENTRIES]

    def _expand(self, written: Iterable[str]) -> list[Entry]:
        return [
            parse_entry(text)
            for each in written
            for text in (self.lists.get(each[1:], ()) if each.startswith(LIST_MARK) else (each,))
        ]


def _wider(hosts: _Hosts) -> list[_Hosts]:
    """Every name, wildcard or range that includes all of these hosts."""
    if isinstance(hosts, IPv4Network):
        return [hosts.supernet(new_prefix=length) for length in range(hosts.prefixlen + 1)]
    return [hosts, *(f"*{hosts[at:]}" for at, letter in enumerate(hosts) if letter == ".")]


def _on_ports(entry: Entry, offered: set[int | None]) -> list[Entry]:
    """No port means the web's ports for a name, and every port for an address."""
    if not isinstance(entry.hosts, str):
        if None in offered or entry.port in offered:
            return [entry]
        ports = sorted(filter(None, offered)) if entry.port is None else []
    else:
        wanted = WEB_PORTS if entry.port is None else (entry.port,)
        ports = [e for e in wanted if e in offered or (e in WEB_PORTS and None in offered)]
        if len(ports) == len(wanted):
            return [entry]
    return [Entry(entry.hosts, port) for port in ports]


def _refusal(field: str, wanted: str, allowed: str) -> RequestError:
    why = f"{wanted} is beyond the ceiling that the operator has set, which allows {allowed}"
    return RequestError(Code.PERMISSION_DENIED, f"{field}: {why}")
