"""The names, the list and the first use of the built-in templates."""

import json

import pytest

from tests.api_fixtures import WAIT, Api, succeeded


def listed(api, field):
    page = api.get("/v1/built-in-templates").raise_for_status().json()
    return [each["name"] for each in page["items"] if each[field]]


def test_a_first_use_builds_the_template_and_says_so(stack, api):
    assert listed(api, "prepared") == ["base", "docker"]
    script = "echo 'int main() { return 7; }' | cc -xc - && ./a.out; echo $?; type -P npm make"
    first = stack.cli("run", "--template", "dev", "-c", script)
    assert first.stdout.split() == ["7", "/usr/bin/npm", "/usr/bin/make"]
    assert "`sandlot template prepare dev`" in first.stderr
    assert "dev: writing the disk" in first.stderr

    second = succeeded(api.begin_create(params=WAIT, template="dev"))
    assert second["result"]["source"] == "base_snapshot"
    assert api.history(sandbox_id=second["sandbox_id"], type="build.output") == []
    shown = json.loads(stack.cli("template", "built-in", "--json").stdout)
    assert [each["name"] for each in shown if each["prepared"]] == ["base", "dev", "docker"]


def test_a_template_that_cannot_be_built_names_the_remedy_and_the_cause(api):
    operation = api.finish(api.begin_create(template="base-science"))
    assert operation["state"] == "failed"
    assert "sandlot template prepare science" in operation["error"]["message"]
    assert "127.0.0.1:1" in operation["error"]["message"]
    assert api.info(operation["sandbox_id"])["template"] == "science"


def test_prepare_needs_no_network_for_what_is_cached_and_refuses_other_names(stack):
    assert "docker: ready" in stack.cli("template", "prepare", "base", "docker").stderr
    refused = stack.cli("template", "prepare", "docker", "mine", check=False)
    assert refused.returncode != 0
    assert "base, dev, docker, science" in refused.stderr


@pytest.mark.parametrize(("field", "least"), [("disk_mib", 2048), ("memory_mib", 512)])
def test_a_size_that_is_too_small_is_refused(api, field, least):
    refused = api.begin_create(template="docker", **{field: least - 1})
    assert refused.status_code == 400
    assert f"{field}: must be at least {least}" in refused.json()["detail"]


def test_base_has_its_tools_and_room_on_the_smallest_disk(api):
    box = api.create(disk_mib=1024)
    api.output(box, "type node jq rg patch nano vi")
    assert int(api.output(box, "df -m --output=avail /").split()[1]) > 550


def test_a_tenants_own_template_hides_a_built_in_one_from_that_tenant_alone(stack, api):
    with Api(stack, stack.new_tenant("namesake")) as own:
        source = own.create()
        own.output(source, "echo mine > mark")
        succeeded(own.post("/v1/templates/docker/builds", json={"sandbox_id": source}, params=WAIT))
        assert own.output(own.create(template="docker"), "cat mark") == "mine"
        assert (listed(own, "hidden"), listed(api, "hidden")) == (["docker"], [])
        assert "docker" not in [each["name"] for each in api.get("/v1/templates").json()["items"]]
        api.output(api.create(template="docker"), "test -S /run/docker.sock -a ! -e mark")
