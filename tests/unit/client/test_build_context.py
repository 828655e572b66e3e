import io
import subprocess
import sys
import tarfile

import pytest

from sandlot import InvalidRequestError, _context
from sandlot_cli.commands.templates import parse_secret
from sandlot_cli.errors import CliError

RULES = "# Für uns\r\n[._]*.swp\r\nbuild\r\n!build/*/keep\r\n"


def packed(folder):
    _context.pack(folder, folder / "Dockerfile", buffer := io.BytesIO())
    return set(tarfile.TarFile(fileobj=io.BytesIO(buffer.getvalue())).getnames())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_an_ignore_file_as_people_save_it(tmp_path, encoding):
    for name in (".a.swp", "a.swp", "build/a/drop", "build/b/keep", "build/c/drop", "last"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / ".dockerignore").write_bytes(RULES.encode(encoding))
    kept = {".dockerignore", "a.swp", "build", "build/b", "build/b/keep", "last"}
    assert packed(tmp_path) == kept
    (tmp_path / "Dockerfile.dockerignore").write_text("*\n!.a.swp")
    assert packed(tmp_path) == {".a.swp"}


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"schl\xfcssel", "not in UTF-8"),
        ("key".encode("utf-16-le"), "not in UTF-8"),
        (b"[a", r"\[a"),
    ],
)
def test_a_pattern_that_cannot_be_read_uploads_nothing(tmp_path, content, complaint):
    (tmp_path / ".dockerignore").write_bytes(content)
    with pytest.raises(InvalidRequestError, match=complaint):
        packed(tmp_path)


def test_a_pattern_matches_in_a_locale_that_is_not_utf_8(tmp_path):
    (tmp_path / "schlüssel").touch()
    (tmp_path / ".dockerignore").write_text("schlüssel")
    script = "import sys, sandlot._context as c; c.pack('.', 'Dockerfile', sys.stdout.buffer)"
    with (tmp_path.parent / "ascii.tar").open("w+b") as archive:
        command = [sys.executable, "-Xutf8=0", "-c", script]
        subprocess.run(command, cwd=tmp_path, env={"LC_ALL": "C"}, stdout=archive, check=True)
        archive.seek(0)
        assert tarfile.TarFile(fileobj=archive).getnames() == [".dockerignore"]


def test_a_dockerfile_keeps_its_letters_or_is_refused_by_its_encoding(tmp_path):
    (path := tmp_path / "Dockerfile").write_text(text := "# ü\nRUN echo ü", encoding="utf-16")
    assert _context.read_dockerfile(path) == text
    path.write_text(text, encoding="latin-1")
    with pytest.raises(InvalidRequestError, match=r"line 2 .* Latin-1"):
        _context.read_dockerfile(path)
    path.write_text("# ü\nFROM base", encoding="latin-1")
    assert _context.read_dockerfile(path).endswith("\nFROM base")
    path.write_text(text, encoding="utf-16-le")
    with pytest.raises(InvalidRequestError, match="UTF-16"):
        _context.read_dockerfile(path)


def test_a_secret_is_given_as_to_docker(tmp_path, monkeypatch):
    (file := tmp_path / "file").write_bytes(b"of a file\r\n")
    monkeypatch.setenv("TOKEN", "of a variable")
    assert parse_secret(f"type=file,id=a,src={file}") == ("a", "of a file\r\n")
    assert parse_secret("id=a,env=TOKEN") == ("a", "of a variable")
    assert parse_secret("id=TOKEN") == ("TOKEN", "of a variable")
    with pytest.raises(CliError) as error:
        parse_secret("token=hunter2")
    assert "hunter2" not in str(error.value)
