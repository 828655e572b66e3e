import os
import shlex
import socket
import subprocess
import sys

import pytest

from tests.stacks import eventually


@pytest.fixture
def tmux(cli, tmp_path):
    def run(*arguments):
        command = ["tmux", "-S", tmp_path / "tmux", "-f", "/dev/null", *arguments]
        return subprocess.check_output(command, env=cli.environment, text=True)

    run("new-session", "-d", "-x", "90", "-y", "20", "sh")
    yield run
    run("kill-server")


def test_the_shell_feels_like_ssh(tmux, box):
    @eventually
    def shows(text):
        assert text in tmux("capture-pane", "-p", "-e")

    def type_and_see(keys, text):
        tmux("send-keys", keys, "Enter")
        shows(text)

    type_and_see(
        f"{shlex.quote(sys.executable)} -m sandlot_cli shell {box.id}; echo code=$?", "user@"
    )
    type_and_see(r"printf '\e[31m%s\e[0m\n' red; stty size", "20 90")
    shows("\x1b[31mred")
    type_and_see("echo at-$((1+1)) > /tmp/at; tail -f /tmp/at", "at-2")
    tmux("send-keys", "C-c")
    type_and_see("echo status=$?", "status=130")
    type_and_see("seq 1000 | less", "18\n19\n:")
    tmux("resize-window", "-x", "60", "-y", "30")
    shows("28\n29\n:")
    tmux("send-keys", "q")
    shows("status=130")
    type_and_see("exit 3", "code=3")
    type_and_see("stty -a | grep -o ' icanon' | tr a-z A-Z", "ICANON")


def test_input_of_any_size_and_kind_is_passed_on(cli, box):
    data = os.urandom(3_000_000)
    assert cli("exec", "-i", box.id, "cat", stdin=data).stdout == data
    assert cli.text("exec", "-i", box.id, "head", "-c1", stdin=b"x" * 3_000_000) == "x"
    assert cli.text("exec", "-t", box.id, "tty").startswith("/dev/pts/")


def test_a_detached_command_is_listed_killed_and_attached_to(cli, box):
    command = cli.text("exec", "-d", box.id, "sh", "-c", "echo begun; sleep 600").strip()
    assert command in cli.text("ps", box.id)
    cli.text("kill", box.id, command[:10], "-s", "term")
    attached = cli("attach", box.id, command)
    assert (attached.stdout, attached.returncode) == (b"begun\n", 143)
    assert command not in cli.text("ps", box.id) and command in cli.text("ps", "-a", box.id)
    assert "no command" in cli.error("kill", box.id, "x")
    assert "MiB" in cli.text("stats", box.id)


def test_cp_treats_folders_as_docker_does(cli, box, folder, tmp_path):
    (tmp_path / "src/sub").mkdir(parents=True)
    (tmp_path / "src/sub/file").write_text("text")
    for source, destination in (("src", ""), ("src/", "/renamed"), ("src/.", "")):
        cli.text("cp", source, f"{box.id}:{folder}{destination}")
    cli.text("cp", f"{box.id}:{folder}", "back")
    found = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("back/**/file"))
    assert found == ["back/renamed/sub/file", "back/src/sub/file", "back/sub/file"]


def test_files_are_rearranged(cli, box, folder):
    place = f"{box.id}:{folder}"
    for arguments in (
        ("mkdir", f"{place}/a/b"),
        ("mv", f"{place}/a", f"{place}/\x1bc"),
        ("chmod", "700", f"{place}/\x1bc"),
    ):
        cli.text("files", *arguments)
    listing = cli.text("files", "ls", place)
    assert "700" in listing and "\x1b" not in listing
    cli.text("files", "rm", "-r", place)
    assert "No such file" in cli.error("files", "stat", place)


def test_port_and_forward_reach_a_server(cli, own_box):
    private = cli.text("port", own_box.id, "8000")
    public = cli.text("port", own_box.id, "8000", "--public")
    assert public.startswith(f"http://8000-{own_box.id}.") and private != public
    assert own_box.info().public_ports == [8000]
    cli.text("port", own_box.id, "8000", "--private")
    assert own_box.info().public_ports == []

    serve = (
        "import socket; s = socket.create_server(('', 8000)); print(); s.accept()[0].send(b'hi')"
    )
    with own_box.stream(["python3", "-uc", serve]) as output:
        next(iter(output))
    with cli.start("forward", own_box.id, "0:8000") as forward:
        port = int(forward.stdout.readline().split()[0].rpartition(b":")[2])
        with socket.create_connection(("127.0.0.1", port)) as connection:
            assert connection.makefile("rb").read() == b"hi"
        forward.terminate()


def test_a_download_does_not_follow_a_link_that_an_earlier_one_left(cli, box, folder, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    box.run(f"mkdir first logs; ln -s {outside} first/logs; touch logs/planted", cwd=folder)
    cli.text("cp", f"{box.id}:{folder}/first/.", ".")
    assert "symlink" in cli.error("cp", f"{box.id}:{folder}/logs", ".")
    assert not list(outside.iterdir())


def test_a_shell_reads_a_pipe_and_attach_without_input_ends_nothing(cli, box):
    assert cli.text("shell", box.id, stdin=b"echo $((6 * 7))") == "42\n"
    command = box.start("echo begun; read line; echo got $line", pty=True)
    with cli.start("attach", box.id, command.id) as attached:
        assert attached.stdout.readline() == b"begun\r\n"
        command.write("this\n")
        assert b"got this" in attached.stdout.read()
