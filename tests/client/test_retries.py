import pytest

import sandlot


def test_a_lost_reply_makes_no_second_sandbox(sdk, client, link, direct, label):
    link.plan("POST", unavailable=True)
    link.plan("POST", cut_reply_at=0)
    box = sdk.Sandbox.create(client=client, metadata=label)
    assert len(link.requests) == 3
    assert [info.id for info in direct.sandboxes(metadata=label)] == [box.id]


def test_a_lost_reply_runs_no_command_twice(box, link, path):
    lost = link.plan("POST", cut_reply_at=0)
    assert box.run(f"echo once >> {path}; echo done").stdout == "done\n"
    assert lost.struck.is_set()
    assert box.files.read_text(path) == "once\n"


def test_a_cut_stream_resumes_to_the_byte(box, link):
    faults = [
        link.plan("POST", cut_reply_at=150_000),
        link.plan("GET .*/events", unavailable=True),
        link.plan("GET .*/events", cut_reply_at=150_000),
    ]
    result = box.run("seq 50000; seq 30000 >&2")
    assert result.stdout == "".join(f"{n}\n" for n in range(1, 50001))
    assert result.stderr == "".join(f"{n}\n" for n in range(1, 30001))
    assert all(fault.struck.is_set() for fault in faults)


def test_retries_end(sdk, stack, link):
    for _ in range(100):
        link.plan("GET", unavailable=True)
    with (
        sdk.Client(link.url, stack.api_key, retry_s=0.3) as client,
        pytest.raises(sandlot.UnavailableError, match="busy"),
    ):
        client.sandboxes()
    assert len(link.requests) > 1


def test_a_refusal_is_not_repeated(sdk, client, link):
    with pytest.raises(sandlot.InvalidRequestError):
        sdk.Sandbox.create(client=client, cpus=0)
    assert len(link.requests) == 1


@pytest.mark.parametrize("service", ["api", "worker"])
def test_a_command_rides_out_a_restart(stack, direct, shared_id, path, service):
    box = sandlot.Sandbox.get(shared_id, client=direct)

    def restart(text):
        if text == "before\n":
            stack.kill(service)
            box.files.write(path, "")

    script = f"echo before; until [ -e {path} ]; do sleep 0.1; done; echo after"
    assert box.run(script, on_stdout=restart).stdout == "before\nafter\n"
