import pytest

from sandlot import ApiError
from sandlot._compose import is_project, locate
from sandlot_shared.protocol import calls, link
from sandlot_worker.builds.in_guest.compose import _copy_dockerfile


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "app/deploy").mkdir(parents=True)
    (tmp_path / "app/deploy/compose.yml").touch()
    (tmp_path / "elsewhere.yml").touch()
    (tmp_path / "app/linked.yml").symlink_to("../elsewhere.yml")
    monkeypatch.chdir(tmp_path)
    return tmp_path.resolve() / "app"


@pytest.mark.parametrize(
    ("folder", "compose", "uploaded", "path"),
    [
        ("app", "deploy/compose.yml", "", "deploy/compose.yml"),
        ("app", "app/deploy/compose.yml", "", "deploy/compose.yml"),
        ("app", "deploy/", "", "deploy"),
        ("app", ".", "", "."),
        (None, "app/deploy/compose.yml", "deploy", "compose.yml"),
        (None, "app/deploy", "deploy", "."),
    ],
)
def test_the_file_is_found_from_the_folder_or_from_here(project, folder, compose, uploaded, path):
    assert locate(folder, compose) == (project / uploaded, path)


@pytest.mark.parametrize("compose", ["elsewhere.yml", "../elsewhere.yml", "linked.yml"])
def test_a_file_that_would_not_be_uploaded_is_refused(project, compose):
    with pytest.raises(ApiError, match="is outside"):
        locate("app", compose)


def test_a_dockerfile_wins_over_a_compose_file(project):
    assert is_project("app/deploy") and not is_project("app")
    (project / "deploy/Dockerfile").touch()
    assert not is_project("app/deploy")


@pytest.mark.parametrize(("encoding", "line"), [("latin-1", 3), ("utf-16", 1)])
def test_a_services_dockerfile_must_be_in_utf8_outside_comments(tmp_path, capsys, encoding, line):
    (tmp_path / "Dockerfile").write_text("# café\nFROM a\nENV A=café\n", encoding)
    with pytest.raises(SystemExit):
        _copy_dockerfile({"context": str(tmp_path), "dockerfile": "Dockerfile"}, tmp_path / "copy")
    assert f"line {line} of {tmp_path}/Dockerfile is not in UTF-8" in capsys.readouterr().out


def test_a_worker_that_would_ignore_the_service_refuses_the_call():
    remove = calls.RemoveTree(b"/data", options=calls.FileOptions(service="db"))
    start = calls.StartCommand("id", "", shell="true", service="db")
    assert link.version_for(remove) == link.version_for(start) == 3
    assert link.version_for(calls.RemoveTree(b"/data")) == 1
