"""What goes to BuildKit, and what is made of its output."""

import pytest

from sandlot_api.usecases import recipes
from sandlot_shared.domain.errors import Failed, RequestError
from sandlot_shared.protocol.wire import BuildTemplate
from sandlot_worker.builds.buildkit_output import BuildkitOutput
from sandlot_worker.builds.dockerfile_text import built_in_meant, needs_newest_syntax, prepared
from sandlot_worker.builds.log import BuildLog

HEX = "ab" * 32
FAILED_RUN = """\
#5 [2/2] RUN fetch an-argument
#5 0.412 an-argument
#5 ERROR: process "/bin/sh -c fetch $KEY" did not complete successfully: exit code: 3
------
 > [2/2] RUN fetch an-argument:
0.412 ERROR: of the step
------
Dockerfile:4
--------------------
   3 |     ARG KEY
   4 | >>> RUN fetch \\
   5 | >>>     $KEY
--------------------
ERROR: failed to solve: process "/bin/sh -c fetch $KEY" did not complete successfully: exit code: 3
"""
BAD_SYNTAX = """\
Dockerfile:2
--------------------
   2 | >>> RUNN true
--------------------
ERROR: failed to solve: dockerfile parse error on line 2: unknown instruction: RUNN
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ufeffFROM a\r\nRUN <<E\r\nb\r\nE\r\n", "FROM a\nRUN <<E\nb\nE\n"),
        ("FROM a\rRUN b\r", "FROM a\nRUN b\n"),
        ("# syntax=docker/dockerfile:1\n# escape=`\nFROM a", "# escape=`\n#\nFROM a"),
        ("#SYNTAX = docker.io/docker/dockerfile:1.4.3\nFROM a", "#\nFROM a"),
        ("# syntax=docker/dockerfile:1.10\nFROM a", None),
        ("# syntax=docker/dockerfile:1.7-labs\nFROM a", None),
        ("FROM a\nCOPY <<E /b\n# syntax=docker/dockerfile:1\nE\n", None),
    ],
)
def test_a_dockerfile_is_prepared_with_its_line_numbers(text, expected):
    assert prepared(text) == (expected or text)


@pytest.mark.parametrize(
    ("text", "error", "is_newer"),
    [
        ("FROM a\ncopy --link \\\n  --chmod=+x a b", "", True),
        ("FROM a\nADD --chmod=$MODE a b", "", True),
        ("FROM a\nCOPY --chmod=0755 a b\nRUN rsync --chmod=u+x a b", "exited with 1", False),
        ("FROM a\nCOPY --parents a b", "parse error on line 2: unknown flag: parents", True),
        ("# syntax=own/syntax\nFROM a\nCOPY --chmod=+x a b", "unknown flag: b", False),
    ],
)
def test_what_the_built_in_syntax_lacks_is_noticed(text, error, is_newer):
    assert needs_newest_syntax(text, error) == is_newer


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("FROM docker\n# not docker:latest\nCOPY --from=docker:27 / /", "docker"),
        ("FROM ${BASE:-docker}", "docker"),
        ("FROM docker:latest", None),
        ("FROM docker:$GIVEN", None),
        ("FROM docker:${TAG:-latest}", None),
        ("FROM base\nCOPY --from=docker.io/library/docker / /", None),
        ("FROM docker:latest AS docker\nFROM base\nCOPY --from=docker / /", None),
    ],
)
def test_only_its_bare_name_means_a_built_in_template(text, meant):
    assert built_in_meant("docker.io/library/docker:latest", text, {"GIVEN": "latest"}) == meant


def test_a_built_in_template_and_the_image_of_its_name_do_not_go_together():
    with pytest.raises(Failed, match="another tag"):
        built_in_meant("docker.io/library/dev:latest", "FROM dev\nCOPY --from=dev:latest / /", {})


def logged(text, arguments=(), secrets=()):
    events = []
    output = BuildkitOutput(log := BuildLog(events.append), dict(arguments), secrets)
    for byte in text.encode():
        output.write(bytes([byte]))
    log.flush()
    return output, "".join(each.text for each in events)


async def test_a_failure_has_its_line_its_reason_and_its_output():
    output, log = logged(FAILED_RUN, {"KEY": "an-argument"})
    assert output.failure() == (
        "line 4: RUN fetch $KEY",
        "it exited with 3",
        "ERROR: of the step\n",
    )
    assert log.startswith("#5 [2/2] RUN fetch ${KEY}\n#5 0.412 an-argument\n")
    step, why, _ = logged(BAD_SYNTAX)[0].failure()
    assert step == "line 2: RUNN true" and why.endswith("unknown instruction: RUNN")
    assert "memory_mib" in logged("#1 DONE\n")[0].failure().why


async def test_a_failure_names_its_own_step_and_not_one_that_it_interrupted():
    output, _ = logged(
        "#3 [2/3] ADD a /\n#3 ERROR: timeout\n#5 [3/3] ADD b /\n#5 ERROR: killed\n"
        "------\n > [2/3] ADD a /:\n------\n------\n > [3/3] ADD b /:\n0.1 cloning\n------\n"
        "ERROR: failed to solve: timeout\n"
    )
    assert output.failure() == ("[2/3] ADD a /", "timeout", "")


async def test_each_line_of_a_secret_is_masked():
    output, log = logged("#5 0.1 first-ü\n#5 0.1 a second }\n", secrets=["first-ü\r\nsecond\n}"])
    assert log == "#5 0.1 ***\n#5 0.1 a *** }\n" and output.showed_a_secret


@pytest.mark.parametrize(
    ("rewritten", "original"),
    [
        ("docker.io/p/library/a/d:t3.1", "docker.io/library/a:3.1"),
        (f"r.test/p5000/p1/d/d{HEX}:t", f"r.test:5000/p1/d@sha256:{HEX}"),
    ],
)
async def test_the_log_has_the_names_that_the_dockerfile_has(rewritten, original):
    _, log = logged(f"#3 FROM localhost:0773/f00/{rewritten}@sha256:{'0' * 64} done\n")
    assert log == f"#3 FROM {original} done\n"


@pytest.mark.parametrize(
    ("dockerfile", "fields", "registry"),
    [
        ("FROM golang:1 AS a\nfrom --platform=linux/amd64 r.test/b\nFROM a", {}, "r.test"),
        ('ARG R="r.test:5"\nFROM ${R}/b', {}, "r.test:5"),
        ("ARG I=r.test/a\nFROM $I", {"args": {"I": "s.test/a"}}, "s.test"),
        ("FROM r.test/a\nFROM s.test/b", {"registry": "S.test"}, "s.test"),
        ("FROM r.test/a\nFROM s.test/b", {}, None),
        ("FROM r.test/a\nFROM team/private", {}, None),
        ("FROM r.test/a\nFROM ${I:-s.test/b}", {}, None),
        ("FROM r.test/a\nCOPY --link \\\n --from=s.test/b / /", {}, None),
        ("FROM r.test/a\nRUN --mount=target=/b,from=s.test/b true", {}, None),
        ("FROM base\nCOPY --from=r.test/a / /\nRUN create --from=cronjob/b", {}, "r.test"),
        ("FROM python", {}, None),
        ("FROM r.test/a", {"registry": "https://r.test"}, None),
    ],
)
def test_a_login_goes_to_one_registry_and_in_doubt_to_none(dockerfile, fields, registry):
    body = BuildTemplate(dockerfile=dockerfile, registry_user="me", **fields)
    if registry:
        assert recipes.login_registry(body) == registry
    else:
        with pytest.raises(RequestError, match="registry: "):
            recipes.login_registry(body)


@pytest.mark.parametrize(
    ("dockerfile", "memory_mib"),
    [("FROM a\nFROM docker", 2048), ("FROM docker\nFROM a", 512), ("FROM a AS dev\nFROM dev", 512)],
)
def test_the_last_stages_built_in_template_gives_the_size(dockerfile, memory_mib):
    assert recipes.size_for(BuildTemplate(dockerfile=dockerfile)).memory_mib == memory_mib
