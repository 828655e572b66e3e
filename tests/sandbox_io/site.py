"""Runs in a guest: a development server on loopback, which accepts only its own Host and Origin."""

import base64
import hashlib
import json
import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PAGE = b"""<script src="/app.js"></script>"""
SCRIPT = b"""
const socket = new WebSocket(`ws://${location.host}/reload`, "hmr");
socket.onopen = () => socket.send("hello");
socket.onmessage = event => parent.postMessage(event.data, "*");
"""


class Site(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        origin = self.headers.get("Origin", "http://localhost:3000")
        if (self.headers["Host"], origin) != ("localhost:3000", "http://localhost:3000"):
            self.answer(403)
        elif self.path == "/reload":
            self.echo_messages()
        elif self.path == "/login":
            self.answer(
                302, Location="http://localhost:3000/home", Set_Cookie="a=b; Domain=localhost"
            )
        elif self.path == "/forwarded":
            self.answer(200, self.forwarded())
        elif self.path == "/cut":
            self.answer(200, b"half", Content_Length=100)
            self.close_connection = True
        elif self.path in ("/", "/app.js"):
            self.answer(200, PAGE if self.path == "/" else SCRIPT, Content_Type="text/html")
        else:
            self.answer(200, json.dumps({"path": self.path, **self.headers}).encode())

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(200, self.forwarded() if self.path == "/forwarded" else body)

    def forwarded(self):
        return " ".join(
            value for name, value in self.headers.items() if "forwarded" in name
        ).encode()

    def echo_messages(self):
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        proof = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        upgrade = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec_WebSocket_Protocol": "hmr"}
        self.answer(101, Sec_WebSocket_Accept=proof, **upgrade)
        self.close_connection = True
        while head := self.rfile.read(6):
            data = bytes(b ^ head[2 + n % 4] for n, b in enumerate(self.rfile.read(head[1] & 127)))
            if data == b"bye":
                self.wfile.write(b"\x88\x05\x0f\xa1bye")
            else:
                data = self.forwarded() if data == b"forwarded" else data
                self.wfile.write(bytes([head[0], len(data)]) + data)


class Digest(socketserver.StreamRequestHandler):
    """Answers only once the client has closed its side."""

    def handle(self):
        self.wfile.write(hashlib.md5(self.rfile.read()).digest())


class OnIpv6(socketserver.TCPServer):
    address_family = socket.AF_INET6


threading.Thread(target=OnIpv6(("::1", 4000), Digest).serve_forever).start()
server = ThreadingHTTPServer(("127.0.0.1", 3000), Site)
print("ready", flush=True)
server.serve_forever()
