"""The script that drains an EKS node, against a stand-in for its metadata service on loopback."""

import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sandlot_cli.stack.host.processes import SYSTEM_PATH
from sandlot_worker.control.status_files import StatusFiles
from tests.deploy.programs import INFRA
from tests.stacks import eventually

STATE = "/latest/meta-data/autoscaling/target-lifecycle-state"


class Metadata(BaseHTTPRequestHandler):
    def do_PUT(self):
        self.answer("token" if self.headers["X-aws-ec2-metadata-token-ttl-seconds"] else None)

    def do_GET(self):
        has_token = self.headers["X-aws-ec2-metadata-token"] == "token"
        self.answer(self.server.items.get(self.path) if has_token else None)
        self.server.asked += 1

    def answer(self, text):
        self.send_response(200 if text else 404)
        self.end_headers()
        self.wfile.write((text or "").encode())


@pytest.fixture
def metadata():
    with ThreadingHTTPServer(("127.0.0.1", 0), Metadata) as server:
        items = {"instance-id": "i-1", "placement/region": "eu-west-1"}
        server.items = {f"/latest/meta-data/{name}": text for name, text in items.items()}
        server.asked = 0
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture
def start(metadata, tmp_path):
    """`aws` only notes how it was called."""
    (aws := tmp_path / "aws").write_text(
        f'#!/bin/sh\necho "$AWS_REGION $*" >> {tmp_path}/calls\necho workers\n'
    )
    aws.chmod(0o755)
    (tmp_path / "worker").mkdir()
    started = []

    def start(seconds):
        script, url = "eks/region/drain-on-termination", f"http://127.0.0.1:{metadata.server_port}"
        argv = [INFRA / script, url, tmp_path / "worker", "hook", str(seconds)]
        started.append(subprocess.Popen(argv, env={"PATH": f"{tmp_path}:{SYSTEM_PATH}"}))
        return started[-1]

    yield start
    for each in started:
        each.kill()
        each.wait()


@eventually
def comes_true(condition):
    assert condition()


def test_the_node_goes_only_once_its_worker_is_empty(metadata, start, tmp_path):
    files, calls = StatusFiles(str(tmp_path)), tmp_path / "calls"
    metadata.items[STATE] = "InService"
    script = start(600)
    comes_true(lambda: metadata.asked >= 2)
    assert not files.leaving.exists()

    metadata.items[STATE] = "Terminated"
    comes_true(files.leaving.exists)
    files.clear()
    comes_true(files.leaving.exists)
    assert not calls.exists()

    files.empty.touch()
    assert script.wait(60) == 0
    assert calls.read_text().splitlines()[-1] == (
        "eu-west-1 autoscaling complete-lifecycle-action --lifecycle-action-result CONTINUE "
        "--lifecycle-hook-name hook --auto-scaling-group-name workers --instance-id i-1"
    )


def test_a_worker_that_never_empties_holds_the_node_only_so_long(metadata, start, tmp_path):
    metadata.items[STATE] = "Terminated"
    assert start(1).wait(60) == 0
    assert "complete-lifecycle-action" in (tmp_path / "calls").read_text()
