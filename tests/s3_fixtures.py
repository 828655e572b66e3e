"""An S3 server (SeaweedFS) on loopback. To isolate them, each test gets its own bucket."""

import itertools
import json
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import httpx
import pytest
from tenacity import retry, stop_after_delay, wait_fixed

from sandlot_cli.stack.host.ports import free_port
from scripts.tools import ensure_tool
from tests.support import DIRECT, FRUGAL_GO

_until_serving = retry(stop=stop_after_delay(90), wait=wait_fixed(0.05), reraise=True)


class S3Server:
    """The S3 gateway is a process of its own, so it stops and starts without losing a byte."""

    def __init__(self, folder, host="127.0.0.1"):
        self._host = host
        self._weed = ensure_tool("weed")
        self._folder = folder
        self._children = {}
        self._buckets = itertools.count()
        self._keys = {"accessKey": secrets.token_hex(8), "secretKey": secrets.token_hex(16)}
        ports = set()
        while len(ports) < 8:
            ports.add(free_port())
        parts = ("master", "volume", "filer", "s3")
        self._ports = {part: (ports.pop(), ports.pop()) for part in parts}
        self._filer = f"http://{self._host}:{self._ports['filer'][0]}"
        self.endpoint = f"http://{self._host}:{self._ports['s3'][0]}"

    def new_bucket(self):
        """The variables that point a stack at a new, empty bucket."""
        name = f"bucket-{next(self._buckets)}"
        httpx.post(f"{self._filer}/buckets/{name}/", **DIRECT).raise_for_status()
        # Left to itself, a new master keeps the first write waiting 14 s for a volume.
        grow = f"http://{self._host}:{self._ports['master'][0]}/vol/grow?collection={name}&count=1"
        _until_serving(lambda: httpx.get(grow, **DIRECT).raise_for_status())()
        return {
            "SANDLOT_STORE_URL": f"s3://{name}/snapshots",
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": self._keys["accessKey"],
            "AWS_SECRET_ACCESS_KEY": self._keys["secretKey"],
        }

    def start(self):
        if "server" not in self._children:
            self._start_storage()
        if "s3" in self._children:
            return
        # Without Admin, a write to a bucket that does not exist fails, as it does on AWS.
        user = {"name": "test", "credentials": [self._keys], "actions": ["Read", "Write", "List"]}
        (self._folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        self._spawn(
            "s3",
            "-config=s3.json",
            "-filer={}:{}.{}".format(self._host, *self._ports["filer"]),
            "-port={}".format(self._ports["s3"][0]),
            "-port.grpc={}".format(self._ports["s3"][1]),
            "-port.iceberg=0",
            f"-localSocket={self._folder}/s3.sock",
        )
        _until_serving(httpx.get)(self.endpoint, **DIRECT)

    def stop(self):
        self._kill("s3")

    def close(self):
        for name in list(self._children):
            self._kill(name)

    def _start_storage(self):
        ports = [
            f"-{part}.{option}={port}"
            for part in ("master", "volume", "filer")
            for option, port in zip(("port", "port.grpc"), self._ports[part], strict=True)
        ]
        self._spawn(
            "server",
            *ports,
            f"-ip={self._host}",
            f"-dir={self._folder}",
            "-master.telemetry=false",
            "-master.peers=none",
            "-master.volumeSizeLimitMB=1024",
            "-volume.max=1000",
            "-volume.minFreeSpace=100MiB",
            "-filer",
            f"-filer.localSocket={self._folder}/filer.sock",
        )

        @_until_serving
        def write():
            url = f"{self._filer}/probe"
            httpx.put(url, content=bytes(4096), timeout=30, **DIRECT).raise_for_status()

        write()

    def _spawn(self, command, *options):
        environ = {"HOME": str(self._folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        with open(self._folder / f"{command}.log", "ab") as log:
            self._children[command] = subprocess.Popen(
                [
                    self._weed,
                    f"-logdir={self._folder}",
                    command,
                    f"-ip.bind={self._host}",
                    *options,
                ],
                cwd=self._folder,
                env=environ | FRUGAL_GO,
                stdout=log,
                stderr=log,
            )

    def _kill(self, name):
        if child := self._children.pop(name, None):
            child.kill()
            child.wait()
            # It makes these for itself, whatever it is told, and a kill leaves them behind.
            for part in ["s3"] if name == "s3" else ["master", "volume", "filer"]:
                for port in self._ports[part]:
                    for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                        path.unlink(missing_ok=True)


@pytest.fixture(scope="module")
def s3():
    """Stopped after each module, since even an idle server takes a twentieth of a core."""
    # Not pytest's folder: a socket's path must be short.
    folder = Path(tempfile.mkdtemp(prefix="sandlot-s3-", dir="/tmp"))
    server = S3Server(folder)
    try:
        server.start()
        yield server
    finally:
        server.close()
        shutil.rmtree(folder)
