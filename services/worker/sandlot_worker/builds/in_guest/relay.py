"""Runs a command beside a registry that asks the host for each image.

The arguments are the port, a token with which every repository's name begins, and the command.
For each name it prints a line, and reads the id of an image that the host has put into dockerd.
The registry then serves that image's manifest and config. It needs no layers, since dockerd has
them. The command's output goes to stderr.
"""

import hashlib
import json
import os
import re
import socketserver
import subprocess
import sys
import threading

_CONFIGS = "/var/lib/docker/image/overlay2/imagedb/content/sha256"
_OCI = "application/vnd.oci.image"

_documents: dict[str, tuple[str, bytes]] = {}
_names: dict[str, str] = {}
_asking = threading.Lock()


def _add(kind: str, content: bytes) -> dict[str, object]:
    digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
    _documents[digest] = (media_type := f"{_OCI}.{kind}.v1+json", content)
    return {"mediaType": media_type, "digest": digest, "size": len(content)}


def _add_list(kind: str, **fields: object) -> dict[str, object]:
    document = {"schemaVersion": 2, "mediaType": f"{_OCI}.{kind}.v1+json", **fields}
    return _add(kind, json.dumps(document).encode())


def _ask_host(name: str) -> str:
    print(name, flush=True)
    with open(f"{_CONFIGS}/{input().removeprefix('sha256:')}", "rb") as file:
        config = json.loads(content := file.read())
    layers = [
        {"mediaType": f"{_OCI}.layer.v1.tar", "digest": digest, "size": 0}
        for digest in config["rootfs"].get("diff_ids") or ()
    ]
    manifest = _add_list("manifest", config=_add("config", content), layers=layers)
    # Without an index, BuildKit would take this image for any platform that a stage asks for.
    platform = {key: config[key] for key in ("os", "architecture")}
    return str(_add_list("index", manifests=[manifest | {"platform": platform}])["digest"])


class _Handler(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        # A client tries TLS first, and its hello need not hold the end of a line.
        if (first := self.rfile.read(1)) not in (b"G", b"H"):
            self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
            return
        line = (first + self.rfile.readline()).decode(errors="replace")
        while self.rfile.readline().strip():
            pass
        found = re.match(rf"(GET|HEAD) /v2/{sys.argv[2]}/(\S+)/(?:manifests|blobs)/(\S+) ", line)
        digest = found[3] if found else ""
        if found and not digest.startswith("sha256:"):
            with _asking:
                if (name := f"{found[2]}:{found[3]}") not in _names:
                    _names[name] = _ask_host(name)
            digest = _names[name]
        if not found or digest not in _documents:
            self.wfile.write(b"HTTP/1.0 404 Not Found\r\n\r\n")
            return
        media_type, content = _documents[digest]
        head = (
            f"HTTP/1.0 200 OK\r\nContent-Type: {media_type}\r\n"
            f"Content-Length: {len(content)}\r\nDocker-Content-Digest: {digest}\r\n\r\n"
        )
        self.wfile.write(head.encode() + content * (found[1] == "GET"))


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    request_queue_size = 128


def main() -> None:
    server = _Server(("127.0.0.1", int(sys.argv[1])), _Handler)
    threading.Thread(target=server.serve_forever, args=(None,)).start()
    status = subprocess.call(sys.argv[3:], stdin=subprocess.DEVNULL, stdout=sys.stderr)
    os._exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main()
