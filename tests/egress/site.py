"""A web server that tells what it was asked, and serves git, pip, events and WebSocket."""

import base64
import hashlib
import io
import json
import subprocess
import time
import zipfile
from http.server import BaseHTTPRequestHandler

from websockets.server import ServerProtocol

GIT_LOGIN = ("x-access-token", "git-token-1234")
WHEEL = "tiny-1.0-py3-none-any.whl"
MIB = bytes(range(256)) * 4096


class Site(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def parse_request(self):
        understood = super().parse_request()
        if understood:
            hosts = self.headers.get_all("Host", [None])
            self.server.internet.seen += [("host", host) for host in hosts]
            self.server.internet.seen.append(("request", (self.path, dict(self.headers))))
        return understood

    def __getattr__(self, name):
        if not name.startswith("do_"):
            raise AttributeError(name)
        return getattr(self, f"serve_{self.path[1:].partition('/')[0]}", self.tell)

    def log_message(self, *_):
        pass

    def read_body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        while trailer := self.rfile.readline().strip():
            self.server.internet.seen.append(("trailer", trailer.decode()))
        return body

    def answer(self, body, status=200, size=None, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": size or len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def tell(self):
        digest = hashlib.sha256(self.read_body()).hexdigest()
        at = self.connection.getsockname()[0]
        self.answer(json.dumps({"site": self.headers["Host"], "at": at, "body": digest}).encode())

    def serve_big(self):
        mib = int(self.path.rpartition("/")[2])
        self.answer(b"", size=mib * len(MIB))
        self.close_connection = True
        for _ in range(mib):
            self.wfile.write(MIB)

    def serve_early(self):
        self.answer(b"", 401)
        self.read_body()

    def serve_cut(self):
        self.answer(b"half", size=100)
        self.close_connection = True

    def serve_events(self):
        """Ends when the connection does, or after ten minutes."""
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.close_connection = True
        for number in range(6000):
            self.wfile.write(b"data: %d\n\n" % number)
            time.sleep(0.1)

    def serve_socket(self):
        protocol = ServerProtocol()
        protocol.receive_data(self.raw_requestline + bytes(self.headers).replace(b"\n", b"\r\n"))
        protocol.send_response(protocol.accept(*protocol.events_received()))
        self.close_connection = True
        while self.wfile.write(b"".join(protocol.data_to_send())):
            protocol.receive_data(self.rfile.read1())
            for frame in protocol.events_received():
                protocol.send_text(b"echo:" + frame.data)

    def serve_simple(self):
        if not self.path.endswith(WHEEL):
            return self.answer(f'<a href="{WHEEL}">{WHEEL}</a>'.encode(), Content_Type="text/html")
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as wheel:
            wheel.writestr("tiny.py", "def main(): print(42)\n")
            info = "tiny-1.0.dist-info"
            wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{info}/entry_points.txt", "[console_scripts]\ntiny = tiny:main\n")
            wheel.writestr(f"{info}/RECORD", "")
        return self.answer(buffer.getvalue())

    def serve_git(self):
        body = self.read_body()
        login = base64.b64encode(":".join(GIT_LOGIN).encode()).decode()
        if self.headers["Authorization"] != f"Basic {login}":
            return self.answer(b"", 401, WWW_Authenticate="Basic")
        path, _, query = self.path.partition("?")
        environ = {
            "GIT_PROJECT_ROOT": self.server.internet.folder,
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "user",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
        }
        output = subprocess.check_output(["/usr/bin/git", "http-backend"], input=body, env=environ)
        head, _, content = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return self.answer(content, Content_Type=headers["Content-Type"])
