"""Lets BuildKit in a build's VM get its images from the worker, and not from the network.

A source policy rewrites each image's name to one in a registry on the guest's loopback, which
passes the name on to the worker. So nothing parses a Dockerfile, and no password enters the guest.
The rewritten names hold a random token, which keeps a RUN or an ADD from using that registry.
"""

import json
import re
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from importlib.resources import files

from sandlot_shared.domain.errors import Cause, Failed
from sandlot_shared.protocol import calls
from sandlot_worker.builds.job import BuildJob

MAX_IMAGES = 32

_PORT = 773
# The leading zero sets this address apart from those that the policy rewrites.
_REGISTRY = f"localhost:0{_PORT}"
_ANY_NAME = r"([^/:\[]+)(?::([1-9]\d*))?/([^:@]+)(?::([^@]+))?(?:@sha256:(\w+))?"
# A repository's name can hold no colon, and no part of it may be empty.
_REWRITTEN = "${1}/p${2}/${3}/d${5}:t${4}"
_REWRITTEN_NAME = r"([\w.-]+)/p(\d*)/([\w./-]+)/d([0-9a-f]*):t([\w.-]*)"
_IN_OUTPUT = re.compile(rf"{_REGISTRY}/\w+/{_REWRITTEN_NAME}(?:@sha256:\w+)?", re.ASCII)
_MAX_NAME_BYTES = 1024


async def run_with_images(
    job: BuildJob,
    argv: Sequence[str],
    provide: Callable[[str], Awaitable[str]],
    on_output: Callable[[bytes], None],
    env: Mapping[str, str] = {},
) -> calls.Exit:
    """Runs a client of BuildKit as root, in a VM where dockerd runs.

    `provide` gets a full name, such as `docker.io/library/python:3`. It puts that image into
    dockerd and returns the image's id, or raises `Failed`.
    """
    assert job.machine is not None
    token, guest = secrets.token_hex(12), job.guest
    policy_file = f"/dev/shm/policy-{token}.json"
    await guest.write_files({policy_file: _policy(token)})
    call = calls.StartCommand(
        f"build-{secrets.token_hex(8)}",
        "",
        argv=[*python_command("relay.py"), str(_PORT), token, *argv],
        user="root",
        env={**env, "EXPERIMENTAL_BUILDKIT_SOURCE_POLICY": policy_file},
        attach=True,
        open_input=True,
    )
    asked, count = b"", 0
    async with aclosing(job.machine.agent.call(call)) as answers:
        while not isinstance(answer := await anext(answers), calls.Exit):
            if not isinstance(answer, calls.Output):
                continue
            if answer.stream == "stderr":
                on_output(answer.data)
            elif (asked := (asked + answer.data)[-_MAX_NAME_BYTES:]).endswith(b"\n"):
                if (count := count + 1) > MAX_IMAGES:
                    raise Failed(Cause.BUILD_FAILED, f"it uses more than {MAX_IMAGES} images")
                found = re.fullmatch(_REWRITTEN_NAME, asked.decode("latin-1").strip(), re.ASCII)
                if not found:
                    raise Failed(Cause.BUILD_FAILED, f"{asked[:100]!r} is not an image's name")
                asked, image_id = b"", await provide(_original(found))
                await guest.call(calls.SendInput(call.id, str(count), f"{image_id}\n".encode()))
    await guest.call(calls.RemoveFile(policy_file.encode(), "root"))
    return answer


def with_original_names(output: str) -> str:
    return _IN_OUTPUT.sub(_original, output)


def python_command(program: str) -> list[str]:
    """The command that runs one of the programs in `in_guest`."""
    source = files("sandlot_worker.builds.in_guest").joinpath(program).read_text()
    return ["/usr/bin/python3", "-I", "-S", "-c", source]


def _original(rewritten: re.Match[str]) -> str:
    host, port, repository, digest, tag = rewritten.groups()
    version = (tag and f":{tag}") + (digest and f"@sha256:{digest}")
    return f"{host}{port and f':{port}'}/{repository}{version}"


def _policy(token: str) -> bytes:
    def rule(action: str, pattern: str, **more: object) -> dict[str, object]:
        selector = {"identifier": f"^docker-image://{pattern}$", "match_type": "REGEX"}
        return {"action": action, "selector": selector, **more}

    rewritten = {"identifier": f"docker-image://{_REGISTRY}/{token}/{_REWRITTEN}"}
    rules = [
        rule("DENY", ".*"),
        rule("CONVERT", _ANY_NAME, updates=rewritten),
        rule("ALLOW", f"{_REGISTRY}/{token}/.*"),
    ]
    return json.dumps({"rules": rules}).encode()
