"""A real Kubernetes API server, and a stand-in for the kubelet that runs pods as processes."""

import base64
import json
import ssl
from ipaddress import IPv4Address
from pathlib import Path
from types import SimpleNamespace

import httpx
import yaml
from msgspec.structs import replace

from sandlot_shared.runtime import authority, keys
from scripts.tools import ensure_tool
from tests.deploy.programs import CACHE, INFRA, answers, tool, translated
from tests.stacks import eventually

CHART = INFRA / "helm/sandlot"
_GROUPS = {
    "Role": "rbac.authorization.k8s.io",
    "RoleBinding": "rbac.authorization.k8s.io",
    "Job": "batch",
}


class Kubernetes:
    def __init__(self, site):
        self.site, self.address = site, (host := site.host("kubernetes")).address
        folder, key, token = site.new_folder("kubernetes"), keys.new_key(), keys.new_key().hex()
        self.root = authority.root_certificate(key)
        seed = authority.signing_seed(keys.worker_key(key, "k"))
        issuer = authority.Issuer(seed, authority.worker_certificate(key, "k"))
        (tls := folder / "tls.pem").write_bytes(issuer.chain_and_key(IPv4Address(self.address)))
        (folder / "ca.pem").write_text(self.root)
        (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
        etcd = [str(ensure_tool("etcd")), f"--data-dir={folder}/etcd"]
        site.start(host, site.program("etcd", etcd, {"ETCD_UNSUPPORTED_ARCH": "arm64"}, {}))
        options = {
            **dict.fromkeys(("tls-cert-file", "tls-private-key-file"), tls),
            **dict.fromkeys(("service-account-key-file", "service-account-signing-key-file"), tls),
            "etcd-servers": "http://127.0.0.1:2379",
            "advertise-address": self.address,
            "service-account-issuer": "https://kubernetes.test",
            "service-cluster-ip-range": "192.0.2.0/24",
            "token-auth-file": folder / "tokens",
            "authorization-mode": "RBAC",
            "allow-privileged": "true",
        }
        argv = [str(ensure_tool("kube-apiserver")), *(f"--{k}={v}" for k, v in options.items())]
        site.start(host, site.program("kube-apiserver", argv, {}, {}))
        url = f"https://{self.address}:6443"
        self._http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cadata=self.root),
            trust_env=False,
            timeout=30,
        )
        self._helm_environ = {
            "HOME": str(folder),
            "HELM_KUBEAPISERVER": url,
            "HELM_KUBETOKEN": token,
            "HELM_KUBECAFILE": str(folder / "ca.pem"),
        }
        eventually(self.call)("GET", "/readyz")

    def call(self, method, path, body=None):
        answer = self._http.request(method, path, json=body, params={"fieldValidation": "Strict"})
        assert answer.is_success, answer.text
        return answer.json() if answer.text.startswith("{") else answer.text

    def helm(self, *arguments, values):
        argv = (*arguments, CHART, "--values", "-")
        return tool("helm", *argv, env=self._helm_environ, input=json.dumps(values)).stdout


class Release:
    """`places` has the address of each host name. A service leads to its first pod."""

    def __init__(self, kubernetes, namespace, values, secrets):
        self._kubernetes, self._site, self.namespace = kubernetes, kubernetes.site, namespace
        self.places, self._nodes = {}, {}
        kubernetes.call("POST", "/api/v1/namespaces", {"metadata": {"name": namespace}})
        # What the controller manager would make.
        self.create("ServiceAccount", {"metadata": {"name": "default"}})
        self.create(
            "ConfigMap",
            {"metadata": {"name": "kube-root-ca.crt"}, "data": {"ca.crt": kubernetes.root}},
        )
        for name, data in secrets.items():
            self.create("Secret", {"metadata": {"name": name}, "stringData": data})
        self._values = values
        self.run_hook()
        # Nothing here runs a Job, and so Helm would wait for that hook in vain.
        kubernetes.helm("install", "--no-hooks", "-n", namespace, "sandlot", values=values)

    def run_hook(self):
        arguments = ("template", "-n", self.namespace, "-s", "templates/prepare.yaml", "sandlot")
        *rights, job = yaml.safe_load_all(self._kubernetes.helm(*arguments, values=self._values))
        made = [self.create(each["kind"], each) for each in (*rights, job)]
        self.delete_pod(
            self.start_pod(f"prepare-{keys.new_key().hex()[:4]}", job["spec"]["template"])
        )
        for each in made:
            self._kubernetes.call(
                "DELETE",
                f"{self._path(each['kind'])}/{each['metadata']['name']}",
                {"propagationPolicy": "Background"},
            )

    def create(self, kind, body):
        return self._kubernetes.call("POST", self._path(kind), body)

    def get(self, kind, name):
        return self._kubernetes.call("GET", f"{self._path(kind)}/{name}")

    def secret(self, name):
        return {
            k: base64.b64decode(v).decode() for k, v in self.get("Secret", name)["data"].items()
        }

    def start_nats(self):
        spec = self.get("StatefulSet", "sandlot-nats")["spec"]
        hosts = [self._site.host(f"sandlot-nats-{n}") for n in range(spec["replicas"])]
        self.places |= {f"{each.name}.{spec['serviceName']}": each.address for each in hosts}
        return [self.start_pod(each.name, spec["template"], host=each) for each in hosts]

    def start(self, component, node=None):
        name, kind = f"sandlot-{component}", "DaemonSet" if node else "Deployment"
        template = self.get(kind, name)["spec"]["template"]
        pod = self.start_pod(f"{name}-{keys.new_key().hex()[:4]}", template, node)
        self.places.setdefault(name, pod.host.address)
        return pod

    def start_pod(self, name, template, node=None, host=None):
        spec = template["spec"] | {"nodeName": node or "plain"}
        made = self.create("Pod", {"metadata": template["metadata"] | {"name": name}, "spec": spec})
        pod = SimpleNamespace(**made, host=host or self._site.host(name), daemons={}, probes=[])
        volumes = {each["name"]: self._volume(pod, each) for each in pod.spec["volumes"]}
        for container in (*pod.spec.get("initContainers", ()), *pod.spec["containers"]):
            places = {
                each["mountPath"]: volumes[each["name"]] for each in container["volumeMounts"]
            }
            places |= self.places
            for path in (
                e
                for v in container["volumeMounts"]
                for e in Path(volumes[v["name"]]).glob("server.conf")
            ):
                path.write_text(translated(path.read_text(), places))
            argv = [*container["command"], *container.get("args", ())]
            program = self._site.program(
                container["name"], argv, self._environ(pod, container), places
            )
            if container in pod.spec["containers"] and pod.spec["restartPolicy"] == "Always":
                pod.daemons[container["name"]] = self._site.start(pod.host, program)
                pod.probes.append((container, program, places))
            else:
                self._site.run(pod.host, program)
        return pod

    def wait_until_ready(self, pod):
        for container, program, places in pod.probes:
            ports = {each["name"]: each["containerPort"] for each in container.get("ports", ())}
            for probe in (
                container.get(f"{e}Probe", {}) for e in ("startup", "liveness", "readiness")
            ):
                if get := probe.get("httpGet"):
                    answers(f"http://{pod.host.address}:{ports[get['port']]}{get['path']}")
                elif "exec" in probe:
                    argv = [translated(each, places) for each in probe["exec"]["command"]]
                    eventually(self._site.run)(pod.host, replace(program, argv=argv))

    def delete_pod(self, pod):
        for container, program, _ in pod.probes:
            if hook := container.get("lifecycle", {}).get("preStop"):
                self._site.run(pod.host, replace(program, argv=hook["exec"]["command"]))
        for daemon in pod.daemons.values():
            daemon.stop()
        path = f"{self._path('Pod')}/{pod.metadata['name']}"
        self._kubernetes.call("DELETE", path, {"gracePeriodSeconds": 0})

    def token_of(self, pod, audience=None):
        bound = {"apiVersion": "v1", "kind": "Pod", "name": pod.metadata["name"]}
        path = f"{self._path('ServiceAccount')}/{pod.spec['serviceAccountName']}/token"
        spec = {"boundObjectRef": bound, "audiences": [audience] if audience else []}
        return self._kubernetes.call("POST", path, {"spec": spec})["status"]["token"]

    def _path(self, kind):
        group = "apps" if kind in ("Deployment", "DaemonSet", "StatefulSet") else _GROUPS.get(kind)
        root = f"/apis/{group}" if group else "/api"
        return f"{root}/v1/namespaces/{self.namespace}/{kind.lower()}s"

    def _field(self, pod, reference):
        section, _, name = reference["fieldRef"]["fieldPath"].partition(".")
        return pod.host.address if name == "podIP" else getattr(pod, section)[name]

    def _environ(self, pod, container):
        environ = {
            "KUBERNETES_SERVICE_HOST": self._kubernetes.address,
            "KUBERNETES_SERVICE_PORT": "6443",
        }
        for each in container.get("envFrom", ()):
            environ |= self.secret(each["secretRef"]["name"])
        for each in container.get("env", ()):
            source = each.get("valueFrom")
            if source and (reference := source.get("secretKeyRef")):
                environ[each["name"]] = self.secret(reference["name"])[reference["key"]]
            else:
                environ[each["name"]] = (
                    self._field(pod, source) if source else each.get("value", "")
                )
        return environ

    def _volume(self, pod, volume):
        if path := volume.get("hostPath", {}).get("path"):
            if path.endswith("/data"):
                node = pod.spec["nodeName"]
                if node not in self._nodes:
                    self._nodes[node] = self._site.data_folder(
                        f"nodes/{node}", has_head_start=bool(self._nodes)
                    )
                return self._nodes[node]
            return CACHE if path.endswith("/cache") else path
        folder = self._site.new_folder(
            f"pods/{self.namespace}/{pod.metadata['name']}/{volume['name']}"
        )
        for source in volume.get("projected", {}).get("sources", [volume]):
            for name, text in self._files(pod, source).items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_text(text)
        return folder

    def _files(self, pod, source):
        if token := source.get("serviceAccountToken"):
            return {token["path"]: self.token_of(pod, token.get("audience"))}
        if "downwardAPI" in source:
            return {each["path"]: self._field(pod, each) for each in source["downwardAPI"]["items"]}
        if "configMap" in source:
            return self.get("ConfigMap", source["configMap"]["name"])["data"]
        if secret := source.get("secret"):
            data = self.secret(secret.get("secretName") or secret["name"])
            return (
                {e["path"]: data[e["key"]] for e in secret["items"]} if "items" in secret else data
            )
        return {}
