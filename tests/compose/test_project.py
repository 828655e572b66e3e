"""One build of a project that has many cases, and one sandbox from it."""

import asyncio
import json
import signal
import subprocess

import pytest

from sandlot import ApiError, AsyncClient, AsyncSandbox, NotFoundError, Sandbox
from sandlot_cli.mcp_server import Tools
from sandlot_shared.protocol.wire import TerminalSize
from tests.built_ins.images import save_curl_image
from tests.sandbox_io.test_ports import fetch
from tests.stacks import eventually
from tests.templates.conftest import PASSWORD, push

POLICY = {"allow": ["allowed.test"]}
COMPOSE_FILE = """
services:
  db:
    image: ${DB_IMAGE:?}
    command: redis-server --protected-mode no --appendonly yes --appendfsync always
    user: app
    group_add: ["77"]
    env_file: db.env
    volumes: [data:/data]
    healthcheck:
      {test: [CMD, redis-cli, ping], interval: 1h, start_period: 10m, start_interval: 1s}
  seed:
    image: ${DB_IMAGE}
    pull_policy: always
    command: redis-cli -h db incr seeded
    depends_on: {db: {condition: service_healthy}}
  web:
    build: ../web
    command: httpd -f -h /site
    hostname: front
    environment: {GREETING: "${GREETING}", PRICE: "$$5 😀"}
    mem_limit: 64m
    ulimits: {nofile: 999}
    ports: ["8000:80"]
    volumes: [../web/ignored:/site]
    depends_on: {seed: {condition: service_completed_successfully}}
  report:
    image: ${PINNED_IMAGE}
    command: id
    network_mode: none
    profiles: [wanted]
  unwanted:
    image: ${DB_IMAGE}-missing
    profiles: [other]
volumes:
  data:
"""
DOCKERFILE = """# syntax=docker/dockerfile:1
FROM {base}
WORKDIR /app
COPY . .
RUN <<END
curl -fsS https://allowed.test/ -o fetched
curl -s https://other.test/ || echo $? > denied
END
"""


def write_project(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder


def as_on_windows(text):
    return "\ufeff" + text.replace("\n", "\r\n")


@pytest.fixture(scope="module")
def log(stack, client, registry, locked_registry, redis_archive, tmp_path_factory):
    """Builds the template `shop`."""
    folder = tmp_path_factory.mktemp("shop")
    base = push(save_curl_image(folder / "image.tar"), f"{registry}/curl:1")
    inspect = ["skopeo", "inspect", "--tls-verify=false", f"docker://{base}"]
    digest = json.loads(subprocess.check_output(inspect))["Digest"]
    variables = f"GREETING=from .env\nCOMPOSE_PROFILES=wanted\nPINNED_IMAGE={base}@{digest}\n"
    files = {
        "deploy/stack.yml": as_on_windows(COMPOSE_FILE),
        "deploy/.env": as_on_windows(variables),
        "deploy/db.env": as_on_windows("ROLE=primary\n"),
        "web/Dockerfile": as_on_windows(DOCKERFILE.format(base=base)),
        "web/.dockerignore": "ignored\n",
        "web/ignored/index.html": "mounted",
        ".dockerignore": "web\n",
    }
    client.secrets.put("login", PASSWORD)
    return stack.cli(
        *("template", "build", "shop", write_project(folder / "project", files)),
        *("--compose", "deploy/stack.yml", "--allow", "allowed.test"),
        *("--build-arg", f"DB_IMAGE={push(redis_archive, f'{locked_registry}/redis:7')}"),
        *("--registry-login", "me:login", "--registry", locked_registry),
        timeout=1500,
    ).stderr


@pytest.fixture(scope="module")
def box(client, log):
    with Sandbox.create("shop", client=client, record=True, network=POLICY) as box:
        yield box


def output(box, service, command, **options):
    return box.run(command, service=service, check=True, **options).stdout.strip()


def test_a_sandbox_starts_with_the_services_running(box, log):
    assert box.source != "boot"
    assert log.splitlines()[-4:] == [
        *("db is ready", "report has finished", "seed has finished", "web is ready")
    ]
    assert output(box, "db", "redis-cli get seeded") == "1"
    assert fetch(box.link(8000).url).text == "mounted"
    assert output(box, None, "pwd; stat -c %U stack.yml") == "/home/user/project/deploy\nuser"


def test_builds_and_containers_obey_the_policy_and_trust_the_gateway(box, internet):
    assert output(box, "web", "ls").split() == ["Dockerfile", "denied", "fetched"]
    assert output(box, "web", "cat denied") == "6"
    assert (
        json.loads(output(box, "web", "curl -sS https://allowed.test/"))["site"] == "allowed.test"
    )
    assert "other.test" not in internet.saw("dns")


def test_a_command_gets_what_docker_exec_would_give_it(box):
    probe = """id; pwd; echo $HOME $ROLE; ulimit -n; umask; env | busybox sort
        for each in mnt net pid ipc uts; do busybox readlink /proc/self/ns/$each; done
        busybox grep -E '^(Cap|NoNewPrivs|SigBlk)' /proc/self/status; cat /proc/self/cgroup"""
    theirs = output(box, None, ["docker", "exec", "deploy-db-1", "/bin/sh", "-c", probe])
    assert output(box, "db", probe) == theirs
    assert theirs.startswith("uid=1200(app) gid=1300 groups=77,1300\n/data\n/ primary\n")

    script = "echo $GREETING $PRICE $MORE; busybox hostname; ulimit -n; pwd"
    script += "; cat /sys/fs/cgroup/memory.max; busybox mount -t tmpfs none /site || echo refused"
    assert output(box, "web", script, env={"MORE": "more"}, cwd="../etc").splitlines() == [
        *("from .env $5 😀 more", "front", "999", "/etc", str(64 * 2**20), "refused")
    ]
    assert output(box, "deploy-db-1", ["id", "-u"], user="root") == "0"


def test_exit_codes_input_and_terminals(box):
    done = box.run("cat; echo oops >/dev/stderr; exit 42", service="db", stdin="given")
    assert (done.exit_code, done.stdout, done.stderr) == (42, "given", "oops\n")
    box.files.write("/garbage", "no program", mode=0o755, service="web")
    for program, code in (("python3", 127), ("/missing", 127), ("/etc", 126), ("/garbage", 126)):
        done = box.run([program], service="web")
        assert (done.exit_code, done.stderr.partition(":")[0]) == (code, program)

    shell = box.start(service="db", pty=TerminalSize(columns=101, rows=33))
    shell.write("busybox stty size </dev/tty; busybox tty; exit 7\n")
    done = shell.wait()
    assert done.exit_code == 7
    assert "33 101\r\n/dev/pts/0\r\n" in done.stdout


def test_signals_timeouts_and_limits_end_the_processes_in_the_container(box):
    done = box.run("busybox setsid sleep 600 & sleep 600", service="web", timeout_s=2)
    assert (done.outcome, done.exit_code) == ("timed_out", 137)
    waiting = box.start(["sleep", "600"], service="web")
    waiting.signal(signal.SIGTERM)
    assert (waiting.wait().outcome, waiting.wait().exit_code) == ("signaled", 143)

    @eventually
    def all_are_gone():
        assert box.run("pidof sleep", service="web").exit_code == 1

    all_are_gone()
    greedy = ["busybox", "dd", "if=/dev/zero", "of=/dev/null", "bs=100M", "count=1"]
    assert box.run(greedy, service="web").outcome == "out_of_memory"
    assert output(box, "web", "pidof httpd") == "1"


def test_files_resolve_inside_a_container_that_has_no_shell(box, tmp_path):
    files, as_root = box.files, {"service": "db", "user": "root"}
    output(box, "db", "busybox ln -s /etc/hostname name; busybox ln -s ../../../data/real link")
    files.move("/bin/sh", "/bin/away", **as_root)
    try:
        assert box.run("true", service="db").exit_code == 127
        assert files.read("name", service="db") == files.read("/etc/hostname", service="db")
        assert files.read("name", service="db") != files.read("/etc/hostname")
        with files.watch(service="db") as changes:
            files.write("link", large := bytes(range(256)) * 8192, service="db")
            assert any(each.path == "real" for each in changes)
        assert files.read("/data/real", service="db") == large
        assert files.stat("real", service="db").uid == 1200
        with pytest.raises(NotFoundError):
            files.stat("/data")
        with pytest.raises(ApiError, match="Permission denied"):
            files.write("/etc/passwd", "", service="db")

        files.upload_folder(write_project(tmp_path / "in", {"a/b": "deep"}), "tree", service="db")
        files.mkdir("tree/made", service="db")
        files.chmod("tree/a/b", 0o600, service="db")
        listed = files.list("tree", depth=2, service="db")
        assert [each.name for each in listed] == ["a", "b", "made"]
        files.download_folder("tree", tmp_path / "out", service="db")
        assert (tmp_path / "out/a/b").read_text() == "deep"
        files.remove("tree", recursive=True, service="db")
        files.remove("real", service="db")
        assert {"tree", "real"}.isdisjoint(each.name for each in files.list(service="db"))
    finally:
        files.move("/bin/away", "/bin/sh", **as_root)


@pytest.mark.parametrize(
    ("service", "problem"), [("dv", "there is no service dv"), ("seed", "seed is not running")]
)
def test_a_service_that_cannot_be_used_gets_the_list(box, service, problem):
    known = "the services are db, report (exited with 0), seed (exited with 0), web"
    for call in (box.run, box.files.read):
        with pytest.raises(ApiError) as refusal:
            call("id", service=service)
        assert refusal.value.message == f"service: {problem}; {known}"


def test_the_cli_the_async_sdk_mcp_and_the_record_know_services(stack, box, cli):
    cli.text("cp", "--service", "web", "-", f"{box.id}:note", stdin=b"copied")
    assert cli.text("exec", "--service", "web", box.id, "cat", "/app/note") == "copied"
    assert "/app/note" in cli.text("files", "ls", "--service", "web", f"{box.id}:")
    assert cli.text("shell", "--service", "db", box.id, stdin=b"echo $ROLE") == "primary\n"
    assert " root@web /app $ cat /app/note\n" in cli.text("logs", box.id, "-n", "2")
    assert box.commands(source="guest")[-1].service == "db"

    async def through_mcp():
        async with AsyncClient(stack.url, stack.api_key) as client:
            await AsyncSandbox(box.id, client).files.remove("note", service="web")
            tools = Tools(client, "shop", {})
            await tools.write_file(box.id, "told", "text", service="db")
            assert await tools.read_file(box.id, "/data/told", service="db") == "text"
            return await tools.run_command(box.id, "cat told", service="db")

    assert asyncio.run(through_mcp()).endswith("stdout:\ntext")


def test_a_fork_has_services_of_its_own_which_outlive_a_suspend(box):
    (child,) = box.fork(1)
    with child:
        output(child, "db", "redis-cli set owner child")
        waiting = child.start("read word; echo $word", service="web", stdin=True)
        child.suspend()
        waiting.write("awake\n")
        assert waiting.wait().stdout == "awake\n"
        assert output(child, "db", "redis-cli get owner") == "child"

        doomed = child.start(["sleep", "600"], service="web")
        output(child, None, "docker kill deploy-web-1")
        assert doomed.wait().exit_code == 137
        doomed.kill()
    assert output(box, "db", "redis-cli exists owner") == "0"


def test_a_boot_starts_the_services_but_not_those_that_have_finished(client, log):
    with Sandbox.create("shop", client=client, memory_mib=1024) as booted:
        assert booted.source == "boot"
        # On a crowded host, the boot may stop waiting before they are up.
        output(booted, None, "while pgrep -x docker-compose; do sleep 1; done")
        assert output(booted, "db", "redis-cli get seeded") == "1"
        assert output(booted, "web", "curl -sS --retry 9 --retry-all-errors front") == "mounted"
