import json
import os
import signal
import subprocess
import sys
import uuid

import pytest

import sandlot
from tests.stack_fixtures import stack as stack


class Process(subprocess.Popen):
    def __exit__(self, kind, *rest):
        # After a failed assertion, nothing else would end a command that is still running.
        if kind is not None:
            self.terminate()
        super().__exit__(kind, *rest)


class Cli:
    """Runs the real command in a process of its own. Output stays bytes."""

    def __init__(self, settings, folder):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("SANDLOT_")}
        self.environment = {**inherited, "XDG_CONFIG_HOME": str(folder), **settings}
        self.folder = folder

    def start(self, *arguments, stderr=subprocess.PIPE):
        # A test run in the background ignores SIGINT, and its children would inherit that.
        ignored = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            return Process(
                [sys.executable, "-m", "sandlot_cli", *arguments],
                env=self.environment,
                cwd=self.folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
            )
        finally:
            signal.signal(signal.SIGINT, ignored)

    def __call__(self, *arguments, stdin=b""):
        with self.start(*arguments) as process:
            stdout, stderr = process.communicate(stdin)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def text(self, *arguments, **options):
        done = self(*arguments, **options)
        assert (done.returncode, done.stderr) == (0, b"")
        return done.stdout.decode()

    def json(self, *arguments):
        return json.loads(self.text(arguments[0], "--json", *arguments[1:]))

    def error(self, *arguments, code=1, **options):
        done = self(*arguments, **options)
        assert done.returncode == code, done.stderr
        (line,) = done.stderr.decode().splitlines()
        assert line.startswith("sandlot: ")
        return line


@pytest.fixture
def offline(tmp_path):
    return Cli({}, tmp_path)


@pytest.fixture
def cli(stack, tmp_path):
    return Cli({"SANDLOT_URL": stack.url, "SANDLOT_API_KEY": stack.api_key}, tmp_path)


@pytest.fixture(scope="module")
def client(stack):
    with sandlot.Client(stack.url, stack.api_key) as client:
        yield client


@pytest.fixture(scope="module")
def box(client):
    with sandlot.Sandbox.create(client=client) as box:
        yield box


@pytest.fixture
def name(client):
    """A name that no other test uses. A sandbox that has it is deleted afterwards."""
    name = f"cli-{uuid.uuid4().hex[:12]}"
    yield name
    for info in client.sandboxes(name=name):
        sandlot.Sandbox.get(info.id, client=client).delete()
