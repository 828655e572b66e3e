"""Answers a guest's DNS queries. Only a query's name and type are sent upstream."""

import hashlib
from ipaddress import IPv4Address

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.resolver
import dns.rrset
from dns.rdatatype import RdataType

from sandlot_guest.protocol import GUEST_ADDRESS, HOST_ADDRESS
from sandlot_shared.domain.egress.entries import parse_host
from sandlot_shared.protocol.wire import Denial
from sandlot_worker.egress.gateway.guest import Guest
from sandlot_worker.egress.gateway.routing import SYNTHETIC_ADDRESSES, Denied

# Other record types get an empty answer. A guest has no IPv6, and HTTPS records would advertise
# QUIC and ECH.
_RESOLVED = (
    *(RdataType.A, RdataType.CAA, RdataType.CNAME, RdataType.MX, RdataType.NS),
    *(RdataType.PTR, RdataType.SOA, RdataType.SRV, RdataType.TXT),
)
_MAX_TTL_S = 30
_MIN_UDP_BYTES, _MAX_UDP_BYTES = 512, 1232


async def answer(guest: Guest, question: bytes, *, over_udp: bool) -> bytes | None:
    """Returns the reply, or None if `question` is not a DNS query."""
    try:
        query = dns.message.from_wire(question[:_MAX_UDP_BYTES])
        reply = dns.message.make_response(query, recursion_available=True)
    except dns.exception.DNSException:
        return None
    if query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
        reply.question.clear()
        reply.set_rcode(dns.rcode.FORMERR)
    else:
        try:
            reply.answer += await _records(guest, query.question[0])
        except Denied as denied:
            guest.report_denial(denied.denial)
            # Not REFUSED: musl would ignore that and wait, and glibc would treat it as temporary.
            reply.set_rcode(dns.rcode.NXDOMAIN)
        except dns.resolver.NXDOMAIN:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        except dns.exception.DNSException:
            reply.set_rcode(dns.rcode.SERVFAIL)
    udp_bytes = min(max(query.payload, _MIN_UDP_BYTES), _MAX_UDP_BYTES)
    return reply.to_wire(max_size=udp_bytes if over_udp else 65535, prefer_truncation=True)


async def _records(guest: Guest, question: dns.rrset.RRset) -> list[dns.rrset.RRset]:
    written = question.name.to_text(omit_final_dot=True)
    if not isinstance(name := parse_host(written), str):
        raise Denied(Denial(written, None, "that is not a host's name"))
    if denial := guest.rules.denial(name, None):
        raise Denied(denial)
    if question.rdclass != dns.rdataclass.IN or question.rdtype not in _RESOLVED:
        return []
    found = (await guest.upstream.resolve(name, question.rdtype)).rrset
    if not found:
        return []
    ttl_s = min(found.ttl, _MAX_TTL_S)
    if question.rdtype != RdataType.A:
        return [dns.rrset.from_rdata_list(question.name, ttl_s, list(found))]
    addresses = [IPv4Address(each.address) for each in found]
    shown = [
        _for_guest(name, a) for a in guest.upstream.reachable(guest.rules, name, addresses, None)
    ]
    for address in shown:
        guest.remember(name, address)
    return [dns.rrset.from_text_list(question.name, ttl_s, "IN", "A", list(map(str, shown)))]


def _for_guest(name: str, address: IPv4Address) -> IPv4Address:
    """Replaces an address that would not reach the gateway, if the guest dialed it."""
    if not address.is_loopback and str(address) not in (GUEST_ADDRESS, HOST_ADDRESS):
        return address
    return SYNTHETIC_ADDRESSES[int.from_bytes(hashlib.sha256(name.encode()).digest()[:3])]
