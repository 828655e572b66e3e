"""Runs in a guest as root, and evaluates each line that it is asked. It stays, since Python and
its certificates are slow to load under emulation."""

import socket
import ssl
import struct
import subprocess
import time

GATEWAY = "169.254.77.1"
PATIENCE_S = 20
SILENCE_S = 1

context = ssl.create_default_context()
context.load_verify_locations("/run/site-root.pem")
context.check_hostname = False
http2_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
http2_context.check_hostname, http2_context.verify_mode = False, ssl.CERT_NONE
http2_context.set_alpn_protocols(["h2", "http/1.1"])
held = {}


def get(host, target="/", more="", method="GET", version="1.1", last=True):
    host_line = f"Host: {host}\r\n" if host else ""
    closing = "Connection: close\r\n" if last else ""
    return f"{method} {target} HTTP/{version}\r\n{host_line}{more}{closing}\r\n"


def dial(address, port, sni=None, source=""):
    """An empty `sni` gives TLS without one."""
    connection = socket.create_connection((address, port), PATIENCE_S, (source, 0))
    return (
        connection if sni is None else context.wrap_socket(connection, server_hostname=sni or None)
    )


def talk(address, port, *steps, sni=None, until=None):
    """Sends each text, and sleeps for each number. Returns all that came back."""
    heard = b""
    try:
        with dial(address, port, sni) as connection:
            for step in steps:
                if isinstance(step, str):
                    connection.sendall(step.encode("latin-1"))
                else:
                    time.sleep(step)
            while not (until and until.encode() in heard) and (data := connection.recv(65536)):
                heard += data
    except OSError as error:
        heard += b" " + type(error).__name__.encode()
    return heard.decode("latin-1")


def https(address, name, request=None, port=443):
    return talk(address, port, request or get(name), sni=name)


def stream(authority, path="/", *more, method="GET", scheme="https"):
    """The fields of an HTTP/2 request. Those that are None are left out."""
    fields = {":method": method, ":scheme": scheme, ":authority": authority, ":path": path}
    return [*(each for each in fields.items() if each[1] is not None), *more]


def frame(kind, flags, stream_id, body=b""):
    return len(body).to_bytes(3) + bytes([kind, flags]) + stream_id.to_bytes(4) + body


def headers(stream_id, fields, end=True):
    """Each field is an HPACK literal, of less than 127 bytes."""
    texts = [[bytes([len(text)]) + text.encode() for text in each] for each in fields]
    return frame(1, 4 | end, stream_id, b"".join(b"\0" + name + value for name, value in texts))


def h2(address, sni, *streams, port=None, late=0, key=None):
    """Sends each list of fields, or of raw frames, as a stream once the one before has ended.

    Returns the content of all frames that came back. With a `key`, holds the connection from the
    first DATA on.
    """
    connection = dial(address, port or (443 if sni else 80))
    if sni:
        connection = http2_context.wrap_socket(connection, server_hostname=sni)
        if connection.selected_alpn_protocol() != "h2":
            connection.sendall(get(sni).encode())
            return connection.makefile(encoding="latin-1").read()
    time.sleep(late)
    connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0))
    heard, reader = b"", connection.makefile("rb")
    for number, each in enumerate(streams):
        connection.sendall(each if isinstance(each, bytes) else headers(2 * number + 1, each))
        while head := reader.read(9):
            heard += reader.read(int.from_bytes(head[:3]))
            kind, ends = head[3], head[4] & 1
            if key and kind == 0:
                held[key] = connection
            if key in held or (kind in (0, 1) and ends):
                break
    return heard.decode("latin-1")


def read_slowly(address, name, mib, sni):
    with dial(address, 443 if sni else 80, sni) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 * 1024)
        connection.sendall(get(name, f"/big/{mib}").encode())
        time.sleep(1)
        return len(connection.makefile("rb").read().partition(b"\r\n\r\n")[2])


def issuer(address, name):
    with dial(address, 443, name) as connection:
        return ssl.DER_cert_to_PEM_cert(connection.getpeercert(True))


def hello(name):
    outgoing = ssl.MemoryBIO()
    try:
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    except ssl.SSLWantReadError:
        return outgoing.read().decode("latin-1")
    raise AssertionError


def in_two_records(record):
    body = record[5:]
    return "".join(
        record[:3] + struct.pack("!H", len(part)).decode("latin-1") + part
        for part in (body[:60], body[60:])
    )


def query(name, kind=1):
    labels = name.split(".") if isinstance(name, str) else name
    question = b"".join(bytes([len(label)]) + label.encode() for label in labels)
    return struct.pack("!6H", 7, 0x100, 1, 0, 0, 0) + question + struct.pack("!BHH", 0, kind, 1)


def dns(name, kind=1, server=GATEWAY, tcp=False, source=""):
    if tcp:
        with dial(server, 53) as connection:
            connection.sendall(struct.pack("!H", len(query(name, kind))) + query(name, kind))
            reply = connection.recv(4096)[2:]
    else:
        reply = datagram(server, 53, query(name, kind), source, SILENCE_S if source else PATIENCE_S)
    code = {0: "NOERROR", 2: "SERVFAIL", 3: "NXDOMAIN", 5: "REFUSED"}[reply[3] & 15]
    return f"{code} {socket.inet_ntoa(reply[-4:]) if reply[7] and kind == 1 else reply[7]}"


def datagram(address, port, data=b"out", source="", patience_s=SILENCE_S):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
        sender.settimeout(patience_s)
        sender.bind((source, 0))
        sender.connect((address, port))
        sender.send(data)
        return sender.recv(4096)


def ping(address):
    with socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP) as sender:
        sender.settimeout(SILENCE_S)
        sender.sendto(b"\x08\x00\xf7\xff\x00\x00\x00\x00", (address, 0))
        return {0: "pong", 3: "prohibited"}[sender.recv(4096)[20]]


def sh(script):
    return subprocess.run(script, shell=True, check=True, capture_output=True).stdout


def syn(address, source, family=socket.AF_INET):
    with socket.socket(family) as connection:
        connection.settimeout(SILENCE_S)
        connection.bind((source, 0))
        connection.connect((address, 80))
        return "connected"


def hold(key, address, port, first, sni=None):
    held[key] = dial(address, port, sni)
    held[key].sendall(first.encode())
    return held[key].recv(65536)


def state_of(key):
    """Reads on for a second."""
    held[key].settimeout(SILENCE_S)
    until = time.monotonic() + SILENCE_S
    try:
        while time.monotonic() < until:
            if not held[key].recv(65536):
                return "closed"
    except TimeoutError:
        pass
    except OSError:
        return "closed"
    return "open"


def websocket(address, name):
    upgrade = "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
    key = "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
    with dial(address, 443, name) as connection:
        connection.sendall(get(name, "/socket", upgrade + key, last=False).encode())
        heard = connection.recv(4096)
        connection.sendall(b"\x81\x85\0\0\0\0hello")
        return heard + connection.recv(4096)


while True:
    with open("/run/ask") as asked:
        expression = asked.read()
    try:
        result = eval(expression)
    except Exception as error:
        result = f"{type(error).__name__}: {error}"
    with open("/run/tell", "w", errors="backslashreplace") as told:
        told.write(str(result).replace("\0", ""))
