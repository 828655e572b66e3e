"""The calls that every supported SDK has. Its arguments are a scenario, and `sync` or `async`."""

import asyncio
import io
import os
import sys
import uuid
from pathlib import Path

import e2b
from support import IS_BASELINE, fetch, got, raises, until

IS_ASYNC = sys.argv[2] == "async"
Sandbox = e2b.AsyncSandbox if IS_ASYNC else e2b.Sandbox
Template = e2b.AsyncTemplate if IS_ASYNC else e2b.Template
MARK = uuid.uuid4().hex


async def output(box, command, **options):
    return (await got(box.commands.run(command, **options))).stdout.strip()


async def listed(limit=None, **query):
    pages, found = Sandbox.list(query=e2b.SandboxQuery(**query), limit=limit), []
    while pages.has_next:
        found += [each.sandbox_id for each in await got(pages.next_items())]
    return found


async def lifecycle():
    metadata = {"a key&=%": f"{MARK} &=%2F+ü"}
    box = await got(Sandbox.create(metadata=metadata, envs={"KEPT": "yes"}, timeout=600))
    info = await got(box.get_info())
    assert (info.metadata, info.state.value, info.template_id) == (metadata, "running", "base")
    assert 595 < (info.end_at - info.started_at).total_seconds() < 660
    await got(box.set_timeout(900))
    assert (await got(box.get_info())).end_at > info.end_at
    (sample,) = await got(box.get_metrics())
    assert 0 < sample.mem_used < sample.mem_total and 0 < sample.disk_used < sample.disk_total

    sleeper = await got(box.commands.run("sleep 600", background=True, timeout=0))
    await got(sleeper.disconnect())
    snapshot = await got(box.create_snapshot())
    copy = await got(Sandbox.create(snapshot.snapshot_id, metadata=metadata))
    assert await output(copy, "echo $E2B_SANDBOX_ID; pgrep sleep") == (
        f"{copy.sandbox_id}\n{sleeper.pid}"
    )
    (found,) = await got(box.list_snapshots().next_items())
    assert found.snapshot_id == snapshot.snapshot_id
    assert await got(Sandbox.delete_snapshot(snapshot.snapshot_id))
    assert not await got(Sandbox.delete_snapshot(snapshot.snapshot_id))

    await got(box.pause())
    assert not await got(box.is_running())
    assert await listed(1, metadata=metadata) == [copy.sandbox_id, box.sandbox_id]
    assert await listed(metadata=metadata, state=[e2b.SandboxState.PAUSED]) == [box.sandbox_id]
    again = await got(Sandbox.connect(box.sandbox_id))
    assert await output(again, "echo $KEPT; pgrep sleep") == f"yes\n{sleeper.pid}"

    assert await got(copy.kill()) and await got(box.kill()) and not await got(box.kill())
    assert not await got(box.is_running()) and await listed(metadata=metadata) == []
    with raises(e2b.SandboxException, "not found"):
        await got(box.files.read("/etc/hostname"))
    with raises(e2b.NotFoundException):
        await got(Sandbox.connect(box.sandbox_id))
    with raises(e2b.AuthenticationException):
        await got(Sandbox.create(api_key="e2b_" + "0" * 40))


async def inside():
    box = await got(Sandbox.create())
    await commands(box)
    await files(box)
    await got(box.git.init("repo", initial_branch="main"))
    await got(box.files.write("repo/new.txt", "text"))
    assert [each.name for each in (await got(box.git.status("repo"))).file_status] == ["new.txt"]
    await got(box.kill())


async def commands(box):
    assert (
        await output(box, "whoami; pwd; echo $A", user="root", envs={"A": "1"}) == "root\n/root\n1"
    )
    assert await output(box, "(sleep 1; echo late) & echo early") == "early\nlate"
    split = r"printf '\xe2\x82'; sleep 0.5; printf '\xac'"
    assert await output(box, split, cwd="~") == "€"
    with raises(e2b.CommandExitException, "why"):
        await got(box.commands.run("echo why >&2; exit 3"))
    with raises(e2b.TimeoutException):
        await got(box.commands.run("sleep 777", timeout=3))
    with raises(e2b.AuthenticationException):
        await got(box.commands.run("true", user="nobody-at-all"))
    with raises(e2b.InvalidArgumentException, "missing"):
        await got(box.commands.run("true", cwd="missing"))

    script = "echo before; touch said; read line; echo $line"
    reader = await got(box.commands.run(script, background=True, stdin=True, envs={"B": "2"}))
    await got(reader.disconnect())
    await until(lambda: box.files.exists("said"))
    (running,) = await got(box.commands.list())
    assert (running.pid, running.args[-1], running.envs) == (reader.pid, script, {"B": "2"})
    again = await got(box.commands.connect(reader.pid))
    await got(box.commands.send_stdin(reader.pid, "typed\n"))
    assert (await got(again.wait())).stdout == "typed\n"
    assert not await got(box.commands.kill(reader.pid))

    sleeper = await got(box.commands.run("sleep 600", background=True))
    assert await got(sleeper.kill())
    with raises(e2b.CommandExitException, "-1"):
        await got(sleeper.wait())

    screen = []
    size = e2b.PtySize(rows=24, cols=80)
    terminal = await got(box.pty.create(size, **({"on_data": screen.append} if IS_ASYNC else {})))
    await got(box.pty.resize(terminal.pid, e2b.PtySize(rows=31, cols=117)))
    await got(box.pty.send_stdin(terminal.pid, b"stty size; exit\n"))
    await got(terminal.wait(**({} if IS_ASYNC else {"on_pty": screen.append})))
    assert b"31 117" in b"".join(screen)


async def files(box):
    content = os.urandom(3_000_000)
    written = await got(box.files.write("/opt/new/ü b.bin", io.BytesIO(content)))
    assert (written.name, written.path) == ("ü b.bin", "/opt/new/ü b.bin")
    assert await got(box.files.read(written.path, format="bytes")) == content
    assert await output(box, "stat -c %U /opt /opt/new /opt/new/*") == "root\nuser\nuser"
    await got(box.files.write_files([{"path": f"~/dir/{n}", "data": n} for n in ("a", "sub/b")]))
    await got(box.files.write("dir/zipped", "z" * 10**6, gzip=True, use_octet_stream=True))
    await output(box, "ln -s sub dir/link")
    found = await got(box.files.list("dir", depth=2))
    assert [each.name for each in found] == ["a", "link", "sub", "b", "zipped"]
    assert (found[1].symlink_target, found[-1].size) == ("/home/user/dir/sub", 10**6)
    assert (found[0].owner, found[0].permissions) == ("user", "-rw-r--r--")
    assert not await got(box.files.make_dir("dir"))
    assert (await got(box.files.rename("dir/a", "moved/a"))).path == "/home/user/moved/a"
    with raises(e2b.NotFoundException):
        await got(box.files.read("dir/a"))

    seen = []
    options = {"on_event": seen.append} if IS_ASYNC else {}
    watch = await got(box.files.watch_dir("dir", recursive=True, **options))
    await got(box.files.write("dir/sub/new", "text"))
    for _ in range(600 * IS_ASYNC):
        await asyncio.sleep(0.1 * (len(seen) < 3))
    events = [(each.name, each.type.value) for each in seen or watch.get_new_events()]
    assert events == [("sub/new", kind) for kind in ("create", "chmod", "write")], events
    await got(watch.stop())
    await got(box.files.remove("dir"))
    assert not await got(box.files.exists("dir"))

    upload = box.upload_url("signed.txt", use_signature_expiration=60)
    assert fetch(upload, b"sent", Content_Type="application/octet-stream")[0] == 200
    assert fetch(box.download_url("signed.txt")) == (200, b"sent")
    assert fetch(box.download_url("signed.txt").replace("signed.txt", "other.txt"))[0] == 401
    assert fetch(upload)[0] == 401


async def templates():
    name = f"built-{MARK}"
    Path(f"{name}/deep").mkdir(parents=True)
    Path(f"{name}/deep/a.txt").write_text(MARK)
    Path(f"{name}/b.skipped").write_text("")
    recipe = (
        Template(file_context_path=".")
        .from_base_image()
        .copy(f"{name}/**/*.txt", "copied")
        .set_envs({"PLAIN": f'it\'s "{MARK}"', "JOINED": "$PLAIN!"})
        .run_cmd("whoami > /who", user="root")
        .set_workdir("/app")
        .run_cmd("echo $(whoami) $(cat ~/copied/deep/a.txt) > made")
        .set_start_cmd("touch started; exec sleep 9999", e2b.wait_for_file("started"))
    )
    log = []
    options = {"cpu_count": 1, "memory_mb": 512}
    built = await got(Template.build(recipe, name, on_build_logs=log.append, **options))
    assert any("whoami" in entry.message for entry in log)
    assert await got(Template.exists(name)) and not await got(Template.exists(f"no-{name}"))
    await got(Template.assign_tags(name, ["stable", "latest"]))
    await got(Template.remove_tags(name, "latest"))
    tags = {each.tag: each.build_id for each in await got(Template.get_tags(built.template_id))}
    assert tags == {"default": built.build_id, "stable": built.build_id}

    box = await got(Sandbox.create(f"team/{name}:stable"))
    seen = await output(box, 'cat /who made; echo "$JOINED"; ls ~/copied; pgrep -c sleep')
    assert seen == f'root\nuser {MARK}\nit\'s "{MARK}"!\ndeep\n1', seen
    await got(box.kill())
    if IS_BASELINE:
        with raises(e2b.BuildException, "exited with 7"):
            await got(Template.build(Template().from_template("base").run_cmd("exit 7"), name))
    print(name, MARK)


asyncio.run(globals()[sys.argv[1]]())
