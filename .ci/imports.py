"""Fails if source files of one crate import each other in a circle, or if `wire/` imports a state machine.

A file imports the file that defines a name, whichever module re-exports it. Tests are left out.
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Segments = tuple[str, ...]

COMMENT_OR_LITERAL = re.compile(r"""//[^\n]*|\bb?r(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL)
INLINE_TESTS = re.compile(r"^#\[cfg\(test\)\]\n(?:pub\(\w+\) )?mod \w+ \{.*?^\}", re.DOTALL | re.MULTILINE)
USE = re.compile(r"^\s*(pub(?:\([^)]*\))? )?use ([^;]+);", re.MULTILINE)
VISIBILITY = re.compile(r"pub\(in [^)]*\)")
PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")


@dataclass
class Module:
    """One source file, and the paths that it names."""

    file: Path
    #: The path behind each name that a `use` brings into scope.
    names: dict[str, Segments] = field(default_factory=dict)
    #: The modules whose names a `use` with `*` brings into scope.
    globs: list[Segments] = field(default_factory=list)
    #: The paths that its own code needs. A re-export alone is not among them.
    needs: list[Segments] = field(default_factory=list)
    body: str = ""


def expand(tree: str) -> Iterator[str]:
    """Yields each path of a `use` tree such as `a::{b, c::{d, e}}`."""
    while group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        leaves = (group[1] + leaf.strip() for leaf in group[2].split(",") if leaf.strip())
        tree = tree.replace(group[0], ",".join(leaves), 1)
    yield from (path.strip().removesuffix("::self") for path in tree.split(","))


def read(file: Path) -> Module:
    code = INLINE_TESTS.sub("", COMMENT_OR_LITERAL.sub("", file.read_text()))
    module = Module(file, body=VISIBILITY.sub("", USE.sub("", code)))
    for is_public, tree in USE.findall(code):
        for leaf in expand(tree):
            text, _, alias = leaf.partition(" as ")
            path = tuple(text.split("::"))
            name = alias or path[-1]
            if name == "*":
                module.globs.append(path[:-1])
            else:
                module.names[name] = path
            if not is_public or (name != "*" and re.search(rf"\b{name}\b", module.body)):
                module.needs.append(path)
    module.needs += [tuple(path.split("::")) for path in PATH.findall(module.body)]
    return module


class Crate:
    """The modules under one `src` folder, by their paths from its root."""

    def __init__(self, source: Path) -> None:
        self.modules: dict[Segments, Module] = {}
        for file in sorted(source.rglob("*.rs")):
            path = file.relative_to(source).with_suffix("").parts
            if "tests" not in path:
                self.modules[path[:-1] if path[-1] in ("mod", "lib", "main") else path] = read(file)

    def find(self, start: Segments, path: Segments, is_inside: bool = False) -> Segments | None:
        """Returns the module that defines `path`, as written in `start`, or `None` if it is another crate's."""
        if not path:
            return start
        head, rest, module = path[0], path[1:], self.modules[start]
        if head in ("crate", "self", "super"):
            return self.find({"crate": (), "self": start, "super": start[:-1]}[head], rest, True)
        if (*start, head) in self.modules and (rest or head not in module.names):
            return self.find((*start, head), rest, True)
        if head in module.names and module.names[head] != (head,):
            target = module.names[head]
            is_foreign = target[0] == head and (*start, head) not in self.modules
            if (*start, head) in self.modules and target[0] == head:
                return (*start, head)
            return None if is_foreign else self.find(start, target + rest)
        for glob in module.globs:
            found = self.find(start, glob) if glob[0] != head and glob[0][0].islower() else None
            definition = rf"\b(?:struct|enum|trait|type|fn|const) {head}\b"
            if found is not None and re.search(definition, self.modules[found].body):
                return found
        return start if is_inside else None

    def imports(self) -> dict[Segments, set[Segments]]:
        """Returns the modules that each module imports."""
        return {
            path: {found for need in module.needs if (found := self.find(path, need)) not in (None, path)}
            for path, module in self.modules.items()
        }


def faults(crate: Crate) -> Iterator[str]:
    imports = crate.imports()
    for path, imported in imports.items():
        for other in sorted(imported):
            if path[:1] == ("wire",) and other[:1] != ("wire",) and "sealbus-proto" in crate.modules[path].file.parts:
                yield f"{crate.modules[path].file} imports {crate.modules[other].file}, which is outside wire/"
    while True:
        try:
            TopologicalSorter(imports).prepare()
            return
        except CycleError as error:
            circle: list[Segments] = error.args[1]
            yield "a circle: " + " imports ".join(str(crate.modules[path].file) for path in reversed(circle))
            imports[circle[1]].remove(circle[0])


def main() -> int:
    sources = [Path(name) for name in sys.argv[1:]] or [*sorted(Path("crates").glob("*/src")), Path("python/src")]
    found = [fault for source in sources for fault in faults(Crate(source))]
    for fault in found:
        print(fault, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
