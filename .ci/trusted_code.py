"""Checks how much code `sealbus-broker` holds. It takes the paths of that and of `sealbus`, where cargo built them."""

import subprocess
import sys
from pathlib import Path

MAX_CRATES = 160
MAX_SHARE = 1 / 3


def code_lines(source: Path) -> int:
    """The lines of a file but for blank ones, comments and its unit tests."""
    code = source.read_text().split("#[cfg(test)]\nmod tests {")[0]
    return sum(1 for line in map(str.strip, code.splitlines()) if line and not line.startswith("//"))


def own_lines(program: Path) -> int:
    """The lines in all the project's files that went into a program. Cargo lists those files beside it."""
    sources = program.with_suffix(".d").read_text().split()[1:]
    return sum(code_lines(Path(source)) for source in sources if source.endswith(".rs"))


def crates(package: str) -> int:
    """The crates that a build of the package compiles, with the project's own, macros and build scripts."""
    command = ["cargo", "tree", "--locked", "--package", package, "--edges", "normal,build", "--prefix", "none"]
    listed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return len({tuple(line.split()[:2]) for line in listed.splitlines()})


def main() -> int:
    broker, whole = (own_lines(Path(program)) for program in sys.argv[1:])
    broker_crates = crates("sealbus-broker")
    print(f"sealbus-broker: {broker_crates} crates, {broker} lines ({broker / whole:.1%})")
    print(f"sealbus: {crates('sealbus-cli')} crates, {whole} lines")
    return int(broker_crates > MAX_CRATES or not 0 < broker <= whole * MAX_SHARE)


if __name__ == "__main__":
    sys.exit(main())
