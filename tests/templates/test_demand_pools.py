"""A template with no pool set gets one from a stream of creates, and loses it afterwards."""

import time

from sandlot import Sandbox
from tests.stacks import eventually, footprint


def test_a_pool_comes_with_a_stream_of_creates_and_goes_after_it(start_stack):
    stack = start_stack(auto_pool_size=1, auto_pool_window_s=45)
    client = stack.client()
    client.templates.build("app", image="base", ready="echo built > note")

    @eventually
    def comes_from_a_pool():
        time.sleep(2)
        with Sandbox.create("app", client=client) as box:
            assert box.source == "warm_pool"
            assert box.run("cat note /etc/hostname").stdout == f"built\n{box.id}\n"

    @eventually
    def no_vm_is_left():
        time.sleep(2)
        assert not footprint(stack.data_dir).vmms

    comes_from_a_pool()
    assert client.templates.get("app").pool_size == 0
    no_vm_is_left()
