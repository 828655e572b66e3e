"""The fetch of a wake on a worker without the bytes, beside plain downloads of the same objects."""

import sys

from bench.bucket import change_memory, roomy_sandbox
from bench.processes import cpu_s, status_mib
from bench.samples import Samples
from bench.stack import Stack
from bench.timed_program import timed_program
from sandlot import Sandbox

SIZES_MIB = (64, 1024)
_BASELINES = {"into files": 0.7, "into files, synced": 0, "thrown away": 0}
# Downloads the newest layer's objects, 16 at a time, in each of the baselines' ways. It has a
# process of its own, as the snapshotter has, since this one relays the bucket's traffic.
_DOWNLOADS = """
import ctypes, os, sys, tempfile, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from obstore.store import S3Store
from sandlot_snapshotter.manifest import decode_index

store = S3Store.from_url(os.environ["SANDLOT_STORE_URL"], client_options={"allow_http": True})

def newest_keys():
    manifests = [e for e in store.list("tenants").collect() if e["path"].endswith("/manifest")]
    manifest = max(manifests, key=lambda each: each["last_modified"])["path"]
    family, layer_id, _ = manifest.rsplit("/", 2)
    chunks = decode_index(memoryview(store.get(manifest).bytes()), layer_id).chunks
    return [manifest, *(f"{family}/{owner}/{name}" for owner in chunks for name in chunks[owner])]

def timed(keys, writes, syncs):
    with tempfile.TemporaryDirectory(dir=os.environ["FOLDER"]) as folder:
        def download(key):
            data = store.get(key).bytes()
            if writes:
                Path(folder, key.rpartition("/")[2]).write_bytes(data)
        os.sync()
        began = time.perf_counter()
        with ThreadPoolExecutor(16) as threads:
            list(threads.map(download, keys))
        if syncs:
            ctypes.CDLL(None).syncfs(fd := os.open(folder, os.O_RDONLY))
            os.close(fd)
        return time.perf_counter() - began

for _ in sys.stdin:
    keys = newest_keys()
    times = timed(keys, True, False), timed(keys, True, True), timed(keys, False, False)
    os.sync()
    print(*times, flush=True)
"""


def measure(samples: Samples, stack: Stack, bucket: dict[str, str], rounds: int) -> None:
    box, snapshotter = roomy_sandbox(stack), stack.pid("snapshotter")
    environ = bucket | {"FOLDER": str(stack.data_dir / "worker" / "volume")}
    with timed_program(sys.executable, _DOWNLOADS, environ) as download:
        for size_mib in SIZES_MIB:
            name = f"{size_mib} MiB"
            change_memory(box, size_mib)
            for _ in range(rounds):
                box.suspend()
                for way, took_ms in zip(_BASELINES, download(), strict=True):
                    samples.add(f"{name}: downloads {way}", took_ms)
                stack.evict_tenants_layers()
                before_s = cpu_s([snapshotter])[snapshotter]
                with samples.timing(f"{name}: wake") as lap:
                    box.wake()
                    lap()
                used_s = cpu_s([snapshotter])[snapshotter] - before_s
                samples.add(f"{name}: the snapshotter's CPU", used_s * 1000)
                samples.add(f"{name}: fetch", _last_fetch_ms(box))
            fetch_ms = samples.percentile(f"{name}: fetch")
            for way, target in _BASELINES.items():
                rate = samples.percentile(f"{name}: downloads {way}") / fetch_ms
                samples.judge(f"{name}: rate of the fetch / downloads {way}", rate, at_least=target)
    samples.judge("snapshotter's peak MiB, after fetches", status_mib(snapshotter, "VmHWM"), 200)


def _last_fetch_ms(box: Sandbox) -> float:
    *_, began, ended = box.events(type=["sandbox.fetching", "sandbox.fetched"])
    return (ended.time - began.time).total_seconds() * 1000
