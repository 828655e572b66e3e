"""The code interpreter, in one `science` sandbox. The last test ends its kernel."""

import base64
import sys

import mcp
import pytest

import sandlot
from tests.api_fixtures import WAIT, refused
from tests.stacks import eventually

PNG = b"\x89PNG"
PLOT = (
    "import matplotlib.pyplot as plt; plt.figure(figsize=(1, 1)).add_axes([0, 0, 1, 1]).axis('off')"
)
PLOT += "; plt.plot([1, 2]);"


def test_the_first_cell_finds_a_warm_and_empty_kernel(box):
    first = box.run_code("import sys; 'pandas' in sys.modules, 'pandas' in dir(), 'gc' in dir()")
    assert (first.text, first.execution_count, first.ok) == ("(True, False, False)", 1, True)


def test_output_results_and_errors(box):
    cell = box.run_code(
        "import os, sys\nx = 20\nprint('out é', end='')\nprint('err', file=sys.stderr)\n"
        "sys.stdout.flush(); os.system('echo child >&2')\n!echo bang\ndisplay('shown')\nx * 2 + 2"
    )
    assert (cell.stdout, cell.stderr, cell.error) == ("out ébang\n", "err\nchild\n", None)
    assert [(each.text, each.is_main) for each in cell.results] == [
        ("'shown'", False),
        ("42", True),
    ]
    assert box.run_code("print('[result]\\n1'); 1").stdout == "[result]\n1\n"
    box.run_code("sys.stdout.close()")
    assert box.run_code("print('open')").stdout == "open\n"
    assert box.run_code("{'a': [1]}").results[0].json == {"a": [1]}
    assert box.run_code("[float('nan'), '\\ud800', object]").results[0].json is None
    assert box.run_code("import asyncio; await asyncio.sleep(0, 'async')").text == "'async'"
    for code, name in (
        ("def f():\n    return 1 / 0\nf()", "ZeroDivisionError"),
        ("if x", "SyntaxError"),
        ("%nosuch", "UsageError"),
        ("input()", "EOFError"),
        ("exit(3)", "SystemExit"),
    ):
        failed = box.run_code(code)
        assert (failed.error.name, failed.exit_code, failed.results) == (name, 1, []), code
    failed = box.run_code("f()")
    assert failed.stderr == "" and "return 1 / 0" in failed.error.traceback
    with pytest.raises(sandlot.CommandFailedError, match="ZeroDivisionError: division by zero"):
        box.run_code("f()", check=True)
    variables = "os.environ['OF_SANDBOX'] + os.environ.get('OF_CELL', '')"
    assert box.run_code(variables, env={"OF_SANDBOX": "no", "OF_CELL": "!"}).text == "'no!'"
    assert box.run_code(variables).text == "'yes'"


def test_tables_images_and_their_limits(box):
    frame = "import pandas; pandas.DataFrame({'a': [1, 2], 'b': ['x', None]}, index=['p', 'q'])"
    (result,) = box.run_code(frame).results
    assert "<table" in result.html and result.table == sandlot.Table(
        columns=["a", "b"], index=["p", "q"], rows=[[1, "x"], [2, None]], total_rows=2
    )
    exact = (
        "from decimal import Decimal; import numpy; pandas.DataFrame({"
        "'f': [3.3e-15, 0.1 + 0.2], 'odd': [-float('inf'), None], 'i': [2**63 - 1, 0],"
        "'t': pandas.to_datetime(['2020-01-02 03:04:05.123456', None]),"
        r"'o': [b'\xff', Decimal('1.10')], 'n': [numpy.arange(2), {'k': numpy.int64(1)}]})"
    )
    assert box.run_code(exact, check=True).results[0].table.rows == [
        [3.3e-15, "-inf", 2**63 - 1, "2020-01-02T03:04:05.123456", r"b'\xff'", [0, 1]],
        [0.1 + 0.2, None, 0, None, "1.10", {"k": 1}],
    ]
    (image,) = box.run_code(PLOT).results
    assert image.png.startswith(PNG) and box.run_code("pass").results == []
    long = box.run_code("pandas.DataFrame({'a': range(100_001)})")
    assert long.truncated and len(long.results[0].table.rows) == 100_000
    huge = box.run_code("display({'text/plain': 'big', 'text/html': 'x' * 2**23}, raw=True); 1")
    assert huge.truncated and [(e.text, e.html) for e in huge.results] == [
        ("big", None),
        ("1", None),
    ]


def test_a_timeout_or_an_interrupt_keeps_the_variables(box):
    late = box.run_code("import time; x = 'kept'\n!sleep 999\nx = 'lost'", timeout_s=5)
    assert (late.outcome, late.error.name) == ("timed_out", "KeyboardInterrupt")
    for wait in ("time.sleep(999)", "await asyncio.sleep(999)"):
        code = f"import asyncio\nprint('begun')\n{wait}\nx = 'lost'"
        stopped = box.run_code(code, on_stdout=lambda _: box.contexts.interrupt())
        assert (stopped.outcome, stopped.error.name) == ("signaled", "KeyboardInterrupt")
    with box.stream_code("print('begun'); time.sleep(999)") as running:
        assert box.run_code("x = 'lost'", timeout_s=0.1).error.name == "NotRun"
        running.abandon()
    assert box.run_code("x").text == "'kept'"


def test_the_http_api_the_history_and_the_record(api, box):
    path, key = f"/v1/sandboxes/{box.id}/cells", {"Idempotency-Key": api.mark}
    body = {"code": "n = globals().get('n', 0) + 1; print('out'); display(n); 1 / 0"}
    cell, again = (api.post(path, json=body, headers=key, params=WAIT).json() for _ in "ab")
    assert cell == again == api.get(f"{path}/{cell['id']}").json()
    assert (cell["stdout"], cell["stderr"], cell["results"][0]["text"]) == ("out\n", "", "1")
    with api.events("GET", f"{path}/{cell['id']}/events", {"Last-Event-ID": "4-0"}) as events:
        assert [name for name, _, _ in events] == ["started", "results", "exit"]
    refused(api.post(path, json={"code": "1", "context": "nosuch"}), 404, "not_found", "nosuch")

    (entry,) = api.get(f"/v1/sandboxes/{box.id}/commands", params={"id": cell["id"]}).json()[
        "items"
    ]
    assert (entry["line"], entry["stdout"]) == (body["code"], "out\n[result]\n1\n")
    assert "ZeroDivisionError" in entry["stderr"]

    @eventually
    def is_in_the_history():
        events = api.history(sandbox_id=box.id, type="command.started")
        assert {e["data"]["command_id"]: e["data"]["program"] for e in events}.get(
            cell["id"]
        ) == "python"

    is_in_the_history()


def test_the_command_line_reads_files_as_saved_and_saves_images(cli, box, tmp_path):
    source = f"print('ü')\r\n{PLOT}\r\n"
    (tmp_path / "wide.py").write_bytes(source.encode("utf-16"))
    done = cli("code", box.id, "-f", "wide.py", "--save", "plots")
    assert done.returncode == 0 and done.stdout.decode().startswith("ü\n<Figure")
    assert (tmp_path / "plots/image-1.png").read_bytes().startswith(PNG)
    assert "not UTF-8" in cli.error("code", box.id, stdin=source.encode("latin-1"))
    failed = cli("code", box.id, stdin="1 / 0".encode("utf-8-sig"))
    assert failed.returncode == 1 and b"ZeroDivisionError" in failed.stderr


async def test_mcp_returns_images_as_images(cli, box):
    arguments = ["-m", "sandlot_cli", "mcp"]
    server = mcp.StdioServerParameters(command=sys.executable, args=arguments, env=cli.environment)
    async with mcp.Client(server) as session:
        result = await session.call_tool(
            "run_code", {"sandbox": box.id, "code": f"print(7)\n{PLOT}"}
        )
    text, image = result.content
    assert text.text.startswith("stdout:\n7\n") and image.mime_type == "image/png"
    assert base64.b64decode(image.data).startswith(PNG)


def test_variables_outlive_a_suspend_and_go_their_own_way_in_a_fork(box):
    box.run_code("import random; x = 'parent'")
    with box.stream_code("print('begun'); import time; time.sleep(999)") as running:
        next(iter(running))
        (child,) = box.fork()
        running.abandon()
    with child:
        child.contexts.interrupt()

        @eventually
        def has_the_inherited_cell():
            assert [each.kind for each in child.commands()] == ["code"]

        has_the_inherited_cell()
        assert child.run_code("y, x = x, 'child'; y").text == "'parent'"
        assert len({each.run_code("random.random()").text for each in (box, child)}) == 2
        child.suspend()
        assert child.run_code("x").text == "'child'"
        gone = child.run_code("import os; os._exit(0)")
        assert (gone.error.name, gone.exit_code) == ("KernelDied", 1)
    assert box.run_code("x").text == "'parent'"


def test_a_kernel_that_dies_says_so_and_is_then_replaced(box):
    pid = box.run_code("import os; x = 1; os.getpid()").text
    # A low limit spares the emulated guest from filling all its memory.
    limit = "echo $(($(cat memory.current) + 2**23)) >memory.max"
    box.run(f"cd /sys/fs/cgroup$(cut -d: -f3 /proc/{pid}/cgroup); {limit}", user="root", check=True)
    hungry = box.run_code("b = bytearray(b'x') * 2**28")
    assert (hungry.outcome, hungry.error.name) == ("out_of_memory", "KernelDied")
    assert "ran out of memory" in hungry.error.message

    assert box.run_code("x").error.name == "NameError"

    (context,) = box.contexts.list()
    pid = box.run_code("import os; os.getpid()").text
    box.run(f"kill -9 {pid}; while [ -d /proc/{pid} ]; do sleep 0.05; done", check=True)
    assert "signal 9" in box.contexts.list()[0].ended
    unaware = box.run_code("print('ran')", context=context.id)
    assert (unaware.stdout, unaware.error.name) == ("", "KernelDied")
    box.contexts.restart()
    assert not box.contexts.list()[0].ended
    box.contexts.delete(context.id)
    assert box.contexts.list() == []
