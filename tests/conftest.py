"""A domain in a temporary folder. SEALBUS names the command, which is by default the one that `cargo build` makes."""

import itertools
import json
import os
import shlex
import subprocess
import time
from pathlib import Path

import pytest

SEALBUS = os.environ.get("SEALBUS") or str(Path(__file__).parents[1] / "target/debug/sealbus")
# No test depends on speed: this only turns a hang into a failure.
PATIENCE = 120
_numbers = itertools.count()


def eventually(condition, describe=lambda: ""):
    deadline = time.monotonic() + PATIENCE
    while not (outcome := condition()):
        assert time.monotonic() < deadline, describe()
        time.sleep(0.01)
    return outcome


class Process:
    def __init__(self, folder, words):
        number = next(_numbers)
        self._out, self._err = folder / f"{number}.out", folder / f"{number}.err"
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.child = subprocess.Popen(words, cwd=folder, stdin=subprocess.DEVNULL, stdout=out, stderr=err)

    @property
    def stdout(self):
        return self._out.read_text(errors="replace")

    @property
    def stderr(self):
        return self._err.read_text()

    @property
    def port(self):
        return int(self.stderr.split("listening on 127.0.0.1:")[1].split()[0])

    def json(self):
        return json.loads(self.stdout)

    def await_words(self, words):
        eventually(lambda: words in self.stdout + self.stderr or self.child.poll() is not None, lambda: self.stderr)
        assert words in self.stdout + self.stderr
        return self

    def exits(self, code=0):
        assert self.child.wait(PATIENCE) == code, self.stderr
        return self

    def terminate(self):
        self.child.terminate()
        return self.exits()

    def kill(self):
        self.child.kill()
        self.child.wait()


class Domain:
    def __init__(self, folder, serve_flags=""):
        self.folder, self._processes = folder, []
        self.admin("init acme --listen 127.0.0.1:0")
        self.authority = self.start("admin", f"serve {serve_flags}")

    def launch(self, *words):
        self._processes.append(Process(self.folder, words))
        return self._processes[-1]

    def spawn(self, home, arguments):
        return self.launch(SEALBUS, "--home", home, *shlex.split(arguments))

    def start(self, home, arguments):
        return self.spawn(home, arguments).await_words("ready")

    def run(self, home, arguments, code=0):
        return self.spawn(home, arguments).exits(code)

    def admin(self, arguments):
        return self.run("admin", arguments)

    def enrol(self, name, *grants, flags=""):
        self.admin(f"invite {name} --out {name}.invite {flags}")
        self.run(name, f"join {name}.invite")
        for grant in grants:
            self.admin(f"grant {name} {grant}")
        return self.folder / name

    def close(self):
        for process in self._processes:
            process.kill()


@pytest.fixture
def domain(tmp_path):
    made = Domain(tmp_path)
    yield made
    made.close()


@pytest.fixture(scope="module")
def gateways(tmp_path_factory):
    """Two MQTT gateways of the stream `s`, on different members. Tests that share them keep to their own topics."""
    made = Domain(tmp_path_factory.mktemp("gateways"))
    made.admin("stream add s")
    for name in ("near", "far"):
        made.enrol(name, "publish s", "subscribe s")
    made.near, made.far = (made.start(name, "gateway mqtt s --listen 127.0.0.1:0") for name in ("near", "far"))
    yield made
    made.close()


@pytest.fixture
def topic():
    return f"t{next(_numbers)}"
