"""The Kubernetes manifests, against the real schemas and then as plain processes.

There is no kubelet here. A pod is a loopback address and a folder, and its command lines are rewritten to use them.
"""

import http.client
import json
import os
import random
import re
import shutil
import stat
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from conftest import PATIENCE, SEALBUS, Process, eventually

DEPLOY = Path(__file__).parents[1] / "deploy"
OBJECTS = [item for path in sorted(DEPLOY.glob("kubernetes/*.yaml")) for item in yaml.safe_load_all(path.read_text())]
SERVICES = [item for item in OBJECTS if item["kind"] == "Service"]
WORKLOADS = {item["metadata"]["name"]: item["spec"] for item in OBJECTS if item["kind"] != "Service"}
CONTAINERFILE = (DEPLOY / "Containerfile").read_text()
ENTRYPOINT = json.loads(re.search(r"^ENTRYPOINT (.*)", CONTAINERFILE, re.M)[1])
IMAGE_VARIABLES = dict(re.findall(r"^ENV (\w+)=(.*)", CONTAINERFILE, re.M))
NAMESPACE = "plant"


def containers(spec):
    return spec.get("initContainers", []) + spec["containers"]


class Pod:
    def __init__(self, cluster, name, address):
        self.cluster, self.address, self.folder = cluster, address, cluster.folder / name
        template = WORKLOADS[name]["template"]
        self.labels, self.spec = template["metadata"]["labels"], template["spec"]
        (self.main,) = self.spec["containers"]
        self.volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        self.volumes |= {claim["metadata"]["name"]: {} for claim in WORKLOADS[name].get("volumeClaimTemplates", [])}
        for volume in self.volumes:
            (self.folder / volume).mkdir(parents=True)

    @property
    def home(self):
        return Path(self.localise(self.main, IMAGE_VARIABLES["SEALBUS_HOME"]))

    def port(self, name):
        return {port["name"]: port["containerPort"] for port in self.main["ports"]}[name]

    def localise(self, container, text):
        """`text`, with this machine's folders and addresses. A path that is on no volume leads nowhere."""
        mounts = {mount["mountPath"]: self.folder / mount["name"] for mount in container["volumeMounts"]}
        paths = "|".join([*mounts, "/var/lib", "/etc", "/tmp"])
        text = re.sub(paths, lambda path: str(mounts.get(path[0], os.devnull)), text)
        text = re.sub(r"([\w.-]+)\.svc:(\d+)", lambda name: self.cluster.resolve(name[1], int(name[2])), text)
        return text.replace("0.0.0.0", self.address)

    def launch(self, container, words=None):
        variables = dict(IMAGE_VARIABLES)
        for variable in container.get("env", []):
            field = variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
            variables[variable["name"]] = NAMESPACE if field == "metadata.namespace" else variable["value"]
        if words is None:
            words = container.get("command", ENTRYPOINT) + container.get("args", [])
            words = [re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], word) for word in words]
        words = [self.localise(container, word) for word in [*map("=".join, variables.items()), *words]]
        self.cluster.processes.append(Process(self.folder, ["env", "-i", f"PATH={self.cluster.path}", *words]))
        return self.cluster.processes[-1]

    def exec(self, script):
        return self.launch(self.main, ["sh", "-ec", script]).exits().stdout

    def mount_secrets(self):
        for name, volume in self.volumes.items():
            if secret := volume.get("secret"):
                shutil.rmtree(self.folder / name)
                (self.folder / name).mkdir()
                if invite := self.cluster.secrets.get(secret["secretName"]):
                    (self.folder / name / "invite").write_text(invite)
                    (self.folder / name / "invite").chmod(secret["defaultMode"])
                assert invite or secret.get("optional"), f"the pod would wait for {secret['secretName']}"

    def initialise(self, code=0):
        self.mount_secrets()
        for container in self.spec.get("initContainers", []):
            self.launch(container).exits(code)

    def start(self):
        self.initialise()
        self.process = self.launch(self.main).await_words("ready: ")
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            if probe in self.main:
                assert self.get(**self.main[probe]["httpGet"]) == 200, probe

    def get(self, path, port):
        connection = http.client.HTTPConnection(self.address, self.port(port), timeout=PATIENCE)
        try:
            connection.request("GET", path)
            return connection.getresponse().status
        finally:
            connection.close()


class Cluster:
    def __init__(self, folder):
        self.folder, self.secrets, self.processes = folder, {}, []
        (folder / "sealbus").symlink_to(Path(shutil.which(SEALBUS)).resolve())
        self.path = f"{folder}:{os.defpath}"
        # With addresses of their own, pods keep their manifests' ports, and meet no other test's.
        network = f"127.{random.randrange(1, 255)}.{random.randrange(256)}"
        self.pods = {name: Pod(self, name, f"{network}.{number}") for number, name in enumerate(WORKLOADS, 1)}

    def resolve(self, name, port):
        (service,) = [item["spec"] for item in SERVICES if f"{item['metadata']['name']}.{NAMESPACE}" == name]
        (pod,) = [pod for pod in self.pods.values() if service["selector"].items() <= pod.labels.items()]
        (target,) = [entry["targetPort"] for entry in service["ports"] if entry["port"] == port]
        return f"{pod.address}:{pod.port(target)}"

    def invite(self, secret, arguments):
        script = f"sealbus invite {arguments} --out /tmp/invite; cat /tmp/invite; rm /tmp/invite"
        self.secrets[secret] = self.pods["sealbus-authority"].exec(script)


@pytest.fixture
def cluster(tmp_path):
    made = Cluster(tmp_path)
    yield made
    for process in made.processes:
        process.kill()


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_the_manifests_fit_the_schemas(version):
    for item in OBJECTS:
        assert kubernetes_validate.validate(item, version, strict=True) == version


@pytest.mark.parametrize("name", WORKLOADS)
def test_pods_are_restricted_and_run_this_release(name):
    release = subprocess.check_output([SEALBUS, "--version"], text=True).split()[1]
    template = WORKLOADS[name]["template"]
    spec, context = template["spec"], template["spec"]["securityContext"]
    assert WORKLOADS[name]["selector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
    assert spec["enableServiceLinks"] is False and spec["automountServiceAccountToken"] is False
    assert context["runAsNonRoot"] and context["seccompProfile"] == {"type": "RuntimeDefault"}
    assert f"\nUSER {context['runAsUser']}:{context['fsGroup']}\n" in CONTAINERFILE
    for container in containers(spec):
        assert container["image"] == f"sealbus:{release}"
        assert container["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }


def test_services_keep_a_pod_that_is_not_ready():
    assert [service["spec"]["publishNotReadyAddresses"] for service in SERVICES] == [True, True]


def test_an_event_reaches_the_member_after_each_pod_restarts(cluster):
    authority, relay, member = (cluster.pods[f"sealbus-{name}"] for name in ("authority", "relay", "member"))

    def deliver(word):
        authority.exec(f"""echo '{{"after": "{word}"}}' | sealbus pub readings""")
        eventually(lambda: word in member.process.stdout, lambda: member.process.stderr)

    # What an interrupted `init` leaves.
    authority.home.with_suffix(".new").mkdir()
    (authority.home.with_suffix(".new") / "authority.db").touch()
    authority.start()

    # The relay comes before its Secret, and is then interrupted before each of its last two writes.
    relay.initialise(code=2)
    cluster.invite("sealbus-relay", "cloud --kind relay")
    for unwritten in (["lease", "joined"], ["joined"]):
        relay.initialise()
        for name in unwritten:
            (relay.home / name).unlink()
    relay.start()
    del cluster.secrets["sealbus-relay"]

    authority.exec("sealbus stream add readings")
    cluster.invite("sealbus-member", "workers --reusable")
    authority.exec("sealbus grant workers subscribe readings")
    member.start()
    deliver("the first start")

    for pod in (authority, relay, member):
        pod.process.terminate()
        # Some storage drivers apply fsGroup at every mount, whatever fsGroupChangePolicy says.
        for path in pod.folder.glob("data/**/*"):
            path.chmod(path.stat().st_mode | stat.S_IRGRP | stat.S_IWGRP)
        pod.start()
        deliver(pod.folder.name)

    # A relay that has had to remove its lease gets another, with no invite.
    relay.process.terminate()
    (relay.home / "lease").unlink()
    relay.start()
    deliver("a lost lease")
    eventually((relay.home / "lease").exists)

    # Without the authority, a relay starts and a member does not.
    for pod in (member, relay, authority):
        pod.process.terminate()
    relay.start()
    member.launch(member.main).exits(4)
    assert all("secret" in volume for volume in member.volumes.values())
