"""How long `sandlot up` waits for the pool, against an api that gives set answers."""

import os

import httpx
import pytest

from sandlot_cli.stack.host.processes import Process
from sandlot_cli.stack.state.data_folder import DataFolder
from sandlot_cli.stack.state.runtime import Runtime
from sandlot_cli.stack.up.readiness import Readiness


@pytest.mark.parametrize(("target", "ready_at_return"), [(4, 1), (0, 0)])
def test_up_waits_for_the_first_clone_unless_there_is_no_pool(tmp_path, target, ready_at_return):
    counts = iter([0, 0, 0, 1, 2, 3, 4])

    def answer(request):
        if request.url.path == "/readyz":
            return httpx.Response(200)
        worker = {"id": "w", "vmm": "qemu", "accelerator": "tcg", "choice_reason": ""}
        pool = {"pool_ready": next(counts), "pool_target": target}
        return httpx.Response(200, json={"items": [worker | pool]})

    supervisor = Process.of("supervisor", os.getpid())
    readiness = Readiness(DataFolder(tmp_path), Runtime(tmp_path), supervisor)
    with httpx.Client(base_url="http://127.0.0.1", transport=httpx.MockTransport(answer)) as api:
        assert readiness.warm_worker(api, "w").pool_ready == ready_at_return
