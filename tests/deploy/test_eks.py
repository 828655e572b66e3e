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

    run.eks = folder / "infra/eks"
    with no_route_out():
        yield run


def applied(tofu, module):
    """The state after the module's `tofu test`."""
    lines = map(json.loads, tofu(module, "test", "-json", "-verbose").splitlines())
    (state,) = (each["test_state"] for each in lines if "test_state" in each)
    return state["values"]["root_module"]


def mocks_of(region, number):
    """The module's own mocks, as the providers of one of the example's regions."""
    text = (INFRA / "eks/region/tests/mocked.tftest.hcl").read_text().partition("variables {")[0]
    text = re.sub(r'(mock_provider "\w+" \{)', rf'\1\nalias = "{region}"\n', text)
    text = re.sub(r"\bus(-ports)?\.example", rf"{region}\1.example", text)
    more = {
        "aws": f'mock_resource "aws_eip" {{\ndefaults = {{ public_ip = "203.0.113.{number}" }}\n}}',
        "kubernetes": 'mock_data "kubernetes_secret_v1" {\n'
        'defaults = { data = { "leaf.creds" = "creds", "ca.pem" = "ca" } }\n}',
    }
    for provider, mock in more.items():
        text = text.replace(f'"{provider}" {{\n', f'"{provider}" {{\n{mock}\n')
    text += f"override_resource {{\ntarget = module.{region}.aws_subnet.control\n"
    text += 'values = { id = "control" }\n}\n'
    return re.sub(r'(:::|")own"', rf'\1{region}"', text)


@pytest.mark.parametrize("example", [soak_only("one-region")])
def test_the_example_is_valid(tofu, example):
    assert json.loads(tofu(example, "validate", "-json"))["diagnostics"] == []


def test_two_regions_are_joined_by_tls_and_let_each_other_in(tofu, tmp_path):
    (tofu.eks / "two-regions/mocked.tftest.hcl").write_text(
        f"""{mocks_of("us", 1)}{mocks_of("eu", 2)}
        variables {{
          image        = "sandlot:1"
          domain       = "example.com"
          caller_cidrs = ["192.0.2.0/24"]
          admin_cidrs  = ["192.0.2.1/32"]
        }}
        run "both" {{}}
        """
    )
    made, rendered = {}, {}
    for module in applied(tofu, "two-regions")["child_modules"]:
        region = module["address"].removeprefix("module.")
        made[region] = {e["address"].split(".", 2)[2]: e["values"] for e in module["resources"]}
        arguments = ["template", "sandlot", CHART]
        for number, values in enumerate(made[region]["helm_release.this"]["values"]):
            (path := tmp_path / f"{region}{number}.yaml").write_text(values)
            arguments += ["--values", path]
        objects = filter(None, yaml.safe_load_all(tool("helm", *arguments).stdout))
        rendered[region] = {(each["kind"], each["metadata"]["name"]): each for each in objects}

    hub, leaf = (
        rendered[e]["ConfigMap", "sandlot-nats"]["data"]["server.conf"] for e in ("us", "eu")
    )
    assert "tls {" in hub.partition("leafnodes")[2]
    assert "tls://us-hub.example.com:7422" in leaf and "hub/ca.pem" in leaf
    assert "us-hub.example.com" in str(rendered["us"]["Job", "sandlot-prepare"])
    assert made["eu"]['kubernetes_secret_v1.this["hub"]']["data"].keys() == {"leaf.creds", "ca.pem"}
    for region, other, address in ("us", "eu", "203.0.113.2/32"), ("eu", "us", "203.0.113.1/32"):
        own = made[region]
        let_in = rendered[region]["Service", "sandlot-api"]["spec"]["loadBalancerSourceRanges"]
        assert let_in == ["192.0.2.0/24", address]
        assert f"{other}=s3://{other}/" in str(rendered[region]["DaemonSet", "sandlot-worker"])
        writes, reads = json.loads(own["aws_iam_role_policy.snapshots"]["policy"])["Statement"]
        assert f"arn:aws:s3:::{other}/*" in set(reads["Resource"]) - {writes["Resource"]}
        control, workers = (own[f'aws_eks_node_group.this["{e}"]'] for e in ("control", "workers"))
        assert not set(control["subnet_ids"]) & set(workers["subnet_ids"])


def test_the_module_applies_to_mocks_and_the_chart_takes_its_values(tofu, tmp_path):
    tool("tofu", "fmt", "-check", "-recursive", INFRA / "eks", env={"HOME": str(tmp_path)})
    made = {each["type"]: each["values"] for each in applied(tofu, "region")["resources"]}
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
