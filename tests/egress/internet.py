"""A small internet in two network namespaces of our own, with no route out.

The calling thread, and all that it starts, is in the first. The servers are in the second.
"""

import os
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import ThreadingHTTPServer
from ipaddress import IPv4Address

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from sandlot_guest.protocol import HOST_ADDRESS
from sandlot_shared.runtime import authority
from sandlot_worker.microvm.host.namespaces import inside
from sandlot_worker.microvm.host.network import GATEWAY_PORT
from sandlot_worker.microvm.host.programs import find_program, run_program
from tests.egress.http2_site import Http2Site
from tests.egress.site import Site

# The worker's own. Of the servers' addresses, the operator has opened all but CLOSED.
OWN = "198.51.100.1"
RESOLVER, SHARED, OTHER, CLOSED = (f"198.51.100.{n}" for n in (17, 18, 19, 200))
OPENED = "198.51.100.16/28"
GREETING_PORT, ECHO_PORT = 2222, 5432
# The other sites speak HTTP/2 as well.
HTTP1_ONLY = "http1.wild.test"
RECORDS = {
    **dict.fromkeys(("allowed.test", "forbidden.test", "db.test", "self-signed.test"), SHARED),
    **dict.fromkeys(("a.wild.test", "a.b.wild.test", "bad.wild.test", "wild.test"), SHARED),
    **dict.fromkeys(("pinned.test", "xn--bcher-kva.test", "wrong-name.test"), SHARED),
    HTTP1_ONLY: SHARED,
    "other.test": OTHER,
    "closed.wild.test": CLOSED,
    "own.wild.test": OWN,
    "loopback.wild.test": "127.0.0.1",
}


class Internet:
    def __init__(self, folder):
        self.folder = folder
        self.records = dict(RECORDS)
        # (what, detail): each "dns" question, "tcp" connection, "udp" datagram, "sni", "host",
        # "request", and HTTP/2 "stream".
        self.seen = []
        key, stranger = os.urandom(32), os.urandom(32)
        self.root_certificate = authority.root_certificate(key)
        self._issuers = [_issuer(key), _issuer(stranger)]
        # A descriptor of the servers' network namespace.
        self.namespace = None
        self._contexts = {}
        self._lock = threading.Lock()
        (folder / "root.pem").write_text(self.root_certificate)
        self.settings = {
            "egress_dns": RESOLVER,
            "egress_ca_file": folder / "root.pem",
            "egress_private_cidrs": OPENED,
        }

    def saw(self, what):
        return [detail for kind, detail in self.seen if kind == what]

    def chain_and_key(self, name):
        issuer = self._issuers[name == "self-signed.test"]
        subject = "other.test" if name == "wrong-name.test" else name
        return issuer.chain_and_key(subject or IPv4Address(SHARED))

    def context_for(self, name, http2=False):
        with self._lock:
            if (name, http2) not in self._contexts:
                path = self.folder / "site.pem"
                path.write_bytes(self.chain_and_key(name))
                context = self._contexts[name, http2] = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(path)
                context.set_alpn_protocols(["h2", "http/1.1"] if http2 else ["http/1.1"])
            return self._contexts[name, http2]


def _issuer(key):
    seed = authority.signing_seed(authority.keys.worker_key(key, "site"))
    return authority.Issuer(seed, authority.worker_certificate(key, "site"))


class Web(ThreadingHTTPServer):
    request_queue_size = 512

    def server_bind(self):
        """Not the parent's, which would ask the host's resolver for our name."""
        socketserver.TCPServer.server_bind(self)

    def finish_request(self, request, address):
        internet = self.internet
        internet.seen.append(("tcp", request.getsockname()))
        has_http2 = self.RequestHandlerClass is Site
        if self.server_address[1] in (443, 8443):
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)

            def choose(connection, name, _):
                internet.seen.append(("sni", name))
                connection.context = internet.context_for(name, has_http2 and name != HTTP1_ONLY)

            context.sni_callback = choose
            request = context.wrap_socket(request, server_side=True)
            is_http2 = request.selected_alpn_protocol() == "h2"
        else:
            is_http2 = request.recv(3, socket.MSG_PEEK) == b"PRI"
        with request:
            (Http2Site if is_http2 else self.RequestHandlerClass)(request, address, self)

    def handle_error(self, *_):
        pass


class Plain(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 512


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.internet.seen.append(("tcp", self.request.getsockname()))
        with suppress(OSError):
            if self.server.server_address[1] == GREETING_PORT:
                self.request.sendall(b"SSH-2.0-greeting\r\n")
            while data := self.request.recv(65536):
                self.server.internet.seen.append(("bytes", data))
                self.request.sendall(b"echo:" + data)


class DatagramEcho(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.internet.seen.append(("udp", self.request[0]))
        self.request[1].sendto(b"echo", self.client_address)


class Resolver(socketserver.BaseRequestHandler):
    def handle(self):
        query = dns.message.from_wire(self.request[0])
        reply, question = dns.message.make_response(query), query.question[0]
        name = question.name.to_text(omit_final_dot=True)
        self.server.internet.seen.append(("dns", name))
        if (address := self.server.internet.records.get(name)) is None:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        elif question.rdtype in (dns.rdatatype.A, dns.rdatatype.TXT):
            reply.answer.append(
                dns.rrset.from_text(question.name, 0, "IN", question.rdtype, address)
            )
        self.request[1].sendto(reply.to_wire(), self.client_address)


def _ip(*commands):
    subprocess.run(
        [find_program("ip"), "-batch", "-"], input="\n".join(commands), text=True, check=True
    )


@contextmanager
def no_route_out():
    """Moves the calling thread into a namespace that has only loopback."""
    with inside("net"):
        _ip("link set lo up")
        yield


@contextmanager
def small_internet(folder):
    internet = Internet(folder)
    with no_route_out(), ExitStack() as cleanup:
        ours = cleanup.enter_context(open("/proc/thread-self/ns/net")).fileno()
        with inside("net"):
            internet.namespace = cleanup.enter_context(open("/proc/thread-self/ns/net")).fileno()
            _ip(
                f"link add far type veth peer name near netns /proc/{os.getpid()}/fd/{ours}",
                *(f"address add {each}/24 dev far" for each in (RESOLVER, SHARED, OTHER, CLOSED)),
                "link set far up",
            )
            servers = [
                *(Web(("", port), Site) for port in (80, 443, 8080, 8443)),
                *(Plain(("", port), Echo) for port in (GREETING_PORT, ECHO_PORT)),
                socketserver.UDPServer((SHARED, 443), DatagramEcho),
                socketserver.UDPServer((RESOLVER, 53), Resolver),
            ]
        _ip(f"address add {OWN}/24 dev near", "link set near up")
        servers.append(Web(("", 8080), Site))
        for server in servers:
            server.internet = internet
            cleanup.enter_context(server)
            threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
            cleanup.callback(server.shutdown)
        yield internet


@contextmanager
def behind_the_gateway(vmm_pid):
    """A sandbox's network namespace, set up so that a host process in it uses the gateway."""
    with open(f"/proc/{vmm_pid}/ns/net") as namespace:
        with inside("net", namespace.fileno()):
            _ip("link set lo up", f"route add {SHARED} dev tap0")
            rule = f"ip daddr {SHARED} meta l4proto tcp dnat to {HOST_ADDRESS}:{GATEWAY_PORT}"
            chain = f"chain out {{ type nat hook output priority 0; {rule}; }}"
            run_program("nft", "-f", "-", stdin=f"table ip host_client {{ {chain}; }}")
        yield namespace.fileno()
