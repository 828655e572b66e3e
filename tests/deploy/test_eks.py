"""The EKS reference, against its providers' schemas and mocks. Nothing here reaches AWS."""

import base64
import email
import json
import os
import re
import shutil
import subprocess

import pytest
import yaml

from sandlot_worker.control.status_files import StatusFiles
from scripts.tools import prefix_of
from tests.deploy.kubernetes import CHART
from tests.deploy.programs import INFRA, tool
from tests.egress.internet import no_route_out
from tests.support import soak_only


@pytest.fixture
def tofu(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tofu")
    shutil.copytree(INFRA, folder / "infra")
    # conda-forge files the providers under Terraform's registry, and OpenTofu looks under its own.
    needed = tool("tofu", "providers", cwd=folder / "infra/eks/region", env={"HOME": str(folder)})
    mirror = folder / "mirror" / re.search(r"provider\[([^/]+)/", needed.stdout)[1]
    (theirs,) = (prefix_of("tofu") / "plugins").iterdir()
    shutil.copytree(theirs, mirror, copy_function=os.symlink)

    def run(module, *arguments):
        # Go's collector would take much of the time in which the providers' schemas are read.
        environ = {"HOME": str(folder), "GOGC": "800"}
        options = {"cwd": folder / "infra/eks" / module, "env": environ}
        tool("tofu", "init", f"-plugin-dir={mirror.parent}", **options)
        return tool("tofu", *arguments, **options).stdout

    with no_route_out():
        yield run


@pytest.mark.parametrize("example", [soak_only("one-region"), "two-regions"])
def test_the_examples_are_valid(tofu, example):
    assert json.loads(tofu(example, "validate", "-json"))["diagnostics"] == []


def test_the_module_applies_to_mocks_and_the_chart_takes_its_values(tofu, tmp_path):
    tool("tofu", "fmt", "-check", "-recursive", INFRA / "eks", env={"HOME": str(tmp_path)})
    lines = map(json.loads, tofu("region", "test", "-json", "-verbose").splitlines())
    (state,) = (each["test_state"] for each in lines if "test_state" in each)
    made = {each["type"]: each["values"] for each in state["values"]["root_module"]["resources"]}
    release, identity = made["helm_release"], made["aws_eks_pod_identity_association"]
    arguments = ("template", release["name"], CHART, "-n", release["namespace"], "--values", "-")
    rendered = yaml.safe_load_all(tool("helm", *arguments, input=release["values"][0]).stdout)
    (workers,) = (each for each in rendered if each and each["kind"] == "DaemonSet")
    pod = workers["spec"]["template"]["spec"]
    assert pod["serviceAccountName"] == identity["service_account"]
    assert workers["metadata"]["namespace"] == identity["namespace"]
    assert pod["nodeSelector"] == made["aws_eks_node_group"]["labels"]
    assert "disks" in [each["name"] for each in pod["initContainers"]]

    # The node's script must find this pod's folder, and release this hook before it lapses.
    user_data = email.message_from_bytes(base64.b64decode(made["aws_launch_template"]["user_data"]))
    (boot,) = (e.get_payload() for e in user_data.walk() if e.get_content_maintype() == "text")
    subprocess.run(["sh", "-n"], input=boot, text=True, check=True)
    script = base64.b64decode(re.search(r"echo (\S+) \| base64", boot)[1])
    assert script == (INFRA / "eks/region/drain-on-termination").read_bytes()
    *_, folder, hook_name, seconds = re.search("ExecStart=(.*)", boot)[1].split()
    (data,) = (each["hostPath"]["path"] for each in pod["volumes"] if each["name"] == "data")
    assert folder == str(StatusFiles(data).leaving.parent)
    hook = made["aws_autoscaling_lifecycle_hook"]
    assert hook["name"] == hook_name and hook["heartbeat_timeout"] > int(seconds)
