"""One sandbox's whole life on a real stack. The lab runs this on each VMM with KVM."""

import pytest

from sandlot_shared.runtime.settings import HostSettings, load
from tests.api_fixtures import Api
from tests.snapshots.workspace import Workspace, empty_layer_cache, stored_files
from tests.stack_fixtures import running_stack
from tests.stacks import eventually
from tests.support import vmm_pids


@pytest.mark.soak_only
def test_memory_and_files_last_through_a_whole_life(servers):
    asked = load(HostSettings)
    with running_stack(servers, pool=1, from_nothing=True) as stack, Api(stack) as api:

        @eventually
        def worker_with_a_full_pool():
            (worker,) = api.get("/v1/workers").json()["items"]
            assert worker["pool_ready"] == 1
            return worker

        worker = worker_with_a_full_pool()
        assert asked.vmm in ("auto", worker["vmm"])
        assert asked.accelerator in ("auto", worker["accelerator"])

        parent = Workspace(api)
        parent.advance()
        # Read past the guest's cache, so that the memory snapshot cannot stand in for the disk.
        api.output(parent.id, "head -c 1M /dev/urandom > blob; sync blob")
        read_blob = "dd if=blob iflag=direct bs=1M status=none | md5sum"
        blob = api.output(parent.id, read_blob)

        def check(box):
            box.advance()
            assert api.output(box.id, read_blob) == blob

        parent.do("pause")
        assert parent.state == "paused"
        parent.do("wake")
        check(parent)

        @eventually
        def no_vmm_runs(*boxes):
            assert not {box.id for box in boxes} & set(vmm_pids(stack))

        parent.do("suspend")
        assert parent.state == "suspended"
        assert stored_files(stack)
        no_vmm_runs(parent)
        empty_layer_cache(stack, "ly*")
        parent.do("wake")
        check(parent)

        child = parent.copy(*parent.do("fork")["sandbox_ids"])
        for box in (child, child, parent):
            check(box)
        assert api.output(child.id, "hostname") != api.output(parent.id, "hostname")

        before = vmm_pids(stack)
        stack.kill("worker")
        # In the lab, a worker takes longer to start than the api waits for it.
        eventually(api.output)(parent.id, "true")
        for box in (parent, child):
            check(box)
            assert vmm_pids(stack)[box.id] == before[box.id]

        for box in (parent, child):
            box.do("delete")
            assert box.state == "deleted"
        no_vmm_runs(parent, child)
