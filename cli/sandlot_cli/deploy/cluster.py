"""The few calls that we make to Kubernetes, from inside a pod."""

import base64
import os
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import httpx

from sandlot_cli.errors import CliError


class Cluster:
    """`account` is the folder in which the pod has its service account."""

    def __init__(self, account: Path) -> None:
        host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
        if not (host and port):
            raise CliError("this runs only in a pod of the Helm chart")
        self._account = account
        self._secrets = f"/api/v1/namespaces/{(account / 'namespace').read_text().strip()}/secrets"
        self._http = httpx.Client(
            base_url=httpx.URL(scheme="https", host=host, port=int(port)),
            verify=ssl.create_default_context(cafile=account / "ca.crt"),
            trust_env=False,
            timeout=30,
        )

    def read_secret(self, name: str) -> dict[str, str]:
        """The secret's files, or {} if it does not exist."""
        data = self._call("GET", f"{self._secrets}/{name}").get("data", {})
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def write_secret(self, name: str, files: Mapping[str, str]) -> None:
        body = {"metadata": {"name": name}, "stringData": dict(files)}
        if not self._call("PUT", f"{self._secrets}/{name}", body):
            self._call("POST", self._secrets, body)

    def review(self, token: str, audience: str) -> dict[str, Any]:
        """A token's user, or {} unless it is valid and meant for this audience."""
        body = {"spec": {"token": token, "audiences": [audience]}}
        status = self._call("POST", "/apis/authentication.k8s.io/v1/tokenreviews", body)["status"]
        is_valid = status.get("authenticated") and audience in status.get("audiences", ())
        return dict(status["user"]) if is_valid else {}

    def _call(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        # Read each time, since the kubelet renews it.
        headers = {"Authorization": f"Bearer {(self._account / 'token').read_text().strip()}"}
        try:
            answer = self._http.request(method, path, json=body, headers=headers)
        except httpx.TransportError as error:
            raise CliError(f"Kubernetes does not answer: {error}") from None
        if answer.status_code == httpx.codes.NOT_FOUND and method != "POST":
            return {}
        if answer.is_error:
            raise CliError(f"Kubernetes refuses {method} {path}: {answer.text[:300]}")
        return dict(answer.json())
