"""Gives each worker's pod the credentials of its own node, so that no node holds the region's key.

The pod shows a token of its service account, in which Kubernetes has named its node.
"""

import hashlib
import json
import re
import sys
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

import httpx
import tenacity

from sandlot_cli.deploy.cluster import Cluster
from sandlot_cli.errors import CliError
from sandlot_cli.output import warn
from sandlot_shared.protocol import link_tls
from sandlot_shared.runtime.http_server import BoundedHttpServer

_AUDIENCE = "sandlot-enrolment"
_NODE = "authentication.kubernetes.io/node-name"
_TIMEOUT_S = 120


def worker_id_of(node: str) -> str:
    """A valid worker id for a node's name. If the name must be changed, a hash keeps it unique."""
    readable = re.sub("[^a-z0-9-]", "-", node.partition(".")[0])[:50]
    return (
        node if readable == node else f"{readable}-{hashlib.sha256(node.encode()).hexdigest()[:12]}"
    )


def serve(
    cluster: Cluster,
    address: tuple[str, int],
    tls_key: bytes,
    user: str,
    files_of: Callable[[str], dict[str, str]],
) -> None:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_POST(self) -> None:
            token = self.headers.get("Authorization", "").removeprefix("Bearer ")
            caller = cluster.review(token, _AUDIENCE) if token else {}
            nodes = caller.get("extra", {}).get(_NODE)
            if caller.get("username") != user or not nodes:
                self.send_error(HTTPStatus.FORBIDDEN, "not a token of a worker's pod")
                return
            body = json.dumps(files_of(worker_id_of(nodes[0]))).encode()
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    class Server(BoundedHttpServer):
        def handle_error(self, request: object, client_address: object) -> None:
            """Logs all but socket errors, which every health probe causes by hanging up."""
            if not isinstance(error := sys.exception(), OSError):
                warn(str(error))

    with Server(address, Handler) as server:
        # The handshake then happens in each connection's own thread.
        server.socket = link_tls.server_context(tls_key).wrap_socket(
            server.socket, server_side=True, do_handshake_on_connect=False
        )
        server.serve_forever()


def enrol(url: str, tls_key: bytes, token: str) -> dict[str, str]:
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(httpx.TransportError),
        wait=tenacity.wait_fixed(1),
        stop=tenacity.stop_after_delay(_TIMEOUT_S),
        reraise=True,
    )
    with httpx.Client(verify=link_tls.client_context(tls_key), trust_env=False, timeout=40) as http:
        try:
            answer = retrying(http.post, url, headers={"Authorization": f"Bearer {token}"})
            return dict(answer.raise_for_status().json())
        except httpx.HTTPError as error:
            raise CliError(f"could not enrol: {error}") from None
