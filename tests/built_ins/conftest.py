import shutil

import pytest

from sandlot_shared.runtime.settings import HostSettings, load
from sandlot_worker.microvm.guest_image import ensure_guest_image
from tests.egress.internet import small_internet
from tests.stack_fixtures import running_stack


@pytest.fixture(scope="package")
def internet(tmp_path_factory):
    with small_internet(tmp_path_factory.mktemp("internet")) as made:
        yield made


@pytest.fixture(scope="package")
def cache_dir(tmp_path_factory):
    """The host's cache, but with nothing of `science` and with only the packages of `dev`."""
    settings, ours = load(HostSettings), tmp_path_factory.mktemp("cache")
    guest = ensure_guest_image(settings).rootfs.parents[1]
    (ours / guest.name).mkdir()
    for entry in guest.iterdir():
        if not (entry.suffix or entry.name.startswith(("science-", "dev-disk-"))):
            (ours / guest.name / entry.name).symlink_to(entry)
    for other in set(guest.parent.iterdir()) - {guest}:
        (ours / other.name).symlink_to(other)
    yield ours
    shutil.rmtree(ours)


@pytest.fixture(scope="package")
def stack(internet, cache_dir):
    """On servers of its own, since those of the session are outside its namespace."""
    offline = {"cache_dir": cache_dir, "debian_mirror": "http://127.0.0.1:1/debian"}
    with running_stack(built_ins=["docker"], **offline, **internet.settings) as started:
        yield started
