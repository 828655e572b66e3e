"""A create from a Compose template, beside `docker compose up --wait` in a fresh `docker` sandbox.

The project is the example's. The `docker` sandbox's create, and its getting the project and the
image, are not timed. The template has no pool.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from bench.samples import Samples
from bench.stack import Stack
from sandlot import Sandbox
from tests.compose.images import save_redis_image
from tests.templates.conftest import push, running_registry

_PROJECT = Path(__file__).parents[1] / "examples/database_sidecar"
_CREATE, _QUERY = "compose: create", "compose: create + query"
_UP = "compose: up --wait in a docker sandbox"
_OURS, _THEIRS = "compose: true in a service", "compose: docker exec true"
_CREATES_PER_ROUND = 4


class Image(NamedTuple):
    registry: str
    name: str
    archive: Path


@contextmanager
def served_image(folder: Path) -> Iterator[Image]:
    archive = save_redis_image(folder / "redis.tar")
    with running_registry(folder) as registry:
        yield Image(registry, push(archive, f"{registry}/redis:7"), archive)


def measure(samples: Samples, stack: Stack, image: Image, rounds: int) -> None:
    stack.client.templates.build("bank", _PROJECT, args={"REDIS_IMAGE": image.name})
    for _ in range(rounds):
        for _ in range(_CREATES_PER_ROUND):
            _time_create(samples, stack)
        _time_up(samples, stack, image)
    samples.compare(_CREATE, _UP, at_most=0.2)
    samples.compare(_QUERY, _UP, at_most=0.2)
    samples.compare(_OURS, _THEIRS)


def _time_create(samples: Samples, stack: Stack) -> None:
    with samples.timing(_CREATE, _QUERY) as lap, Sandbox.create("bank", client=stack.client) as box:
        lap()
        found = box.run(["redis-cli", "-h", "db", "get", "alice"], service="agent")
        assert found.stdout == "100\n", found
        lap()


def _time_up(samples: Samples, stack: Stack, image: Image) -> None:
    with Sandbox.create("docker", client=stack.client, env={"REDIS_IMAGE": image.name}) as box:
        box.files.upload_folder(_PROJECT, "bank")
        box.files.upload(image.archive, "image.tar")
        load = 'loaded=$(docker load -qi image.tar); docker tag "${loaded##* }" "$REDIS_IMAGE"'
        box.run(load, check=True)
        with samples.timing(_UP) as lap:
            box.run(["docker", "compose", "up", "--wait"], cwd="bank", check=True)
            lap()
        with samples.timing(_OURS) as lap:
            box.run(["busybox", "true"], service="db", check=True)
            lap()
        with samples.timing(_THEIRS) as lap:
            box.run(["docker", "exec", "bank-db-1", "busybox", "true"], check=True)
            lap()
