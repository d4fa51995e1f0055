"""Fail if a circle of imports passes through a folder under src/.

An import counts between the two siblings that hold its ends, and follows re-exports. Tests are left
out, and so is what a folder's own mod.rs defines.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

Module = tuple[str, ...]
USE = re.compile(r"^ *(?:pub\S* )?use ([^;]*);", re.MULTILINE)

ALLOWED = {
    # If and Loop lower the graphs inside them.
    ("onnx/ops", "onnx/graph"),
    # A thread's workspace holds the scratch of each kind of kernel.
    *(("target/cpu/memory", f"target/cpu/{kind}") for kind in ("bands", "gemm", "tile")),
}


def leaves(tree: str) -> Iterator[Module]:
    """The paths of a `use` declaration."""
    stems: list[list[str]] = [[]]
    path: list[str] = []
    for token in re.findall(r"\w+|[{},*]", re.sub(r" as \w+", "", tree)) + [","]:
        if token == "{":
            stems.append(stems[-1] + path)
        elif token not in ",}":
            path.append(token)
            continue
        elif path:
            yield (*stems[-1], *path)
        if token == "}":
            stems.pop()
        path = []


def read_sources() -> dict[Module, str]:
    root, sources = Path(__file__).parents[1] / "src", {}
    for file in root.rglob("*.rs"):
        parts = file.relative_to(root).with_suffix("").parts
        if not {"tests", "testing"} & set(parts):
            code = file.read_text().split("#[cfg(test)]\nmod tests {")[0]
            sources[parts[:-1] if parts[-1] in ("mod", "lib") else parts] = re.sub("//.*", "", code)
    return sources


SOURCES = read_sources()


def absolute(module: Module, path: Module) -> Module | None:
    if path[0] == "crate":
        return path[1:]
    if path[0] == "super":
        return absolute(module[:-1], path[1:]) if path[1] == "super" else module[:-1] + path[1:]
    path = path[1:] if path[0] == "self" else path
    return module + path if module + path[:1] in SOURCES else None


def home(path: Module) -> Module:
    """The module that defines an item."""
    length = max(n for n in range(len(path) + 1) if path[:n] in SOURCES)
    module, name = path[:length], path[length : length + 1]
    for tree in USE.findall(SOURCES[module]):
        for leaf in leaves(tree):
            if leaf[-1:] == name and (target := absolute(module, leaf)) and target != path:
                return home(target)
    return module


def imports(module: Module) -> Iterator[Module]:
    code = SOURCES[module]
    trees = USE.findall(code)
    trees += re.findall(r"\b(?:crate|super)(?:::\w+)+", USE.sub("", code))
    paths = (absolute(module, leaf) for tree in trees for leaf in leaves(tree))
    return (home(path) for path in paths if path)


def circle(graph: dict[Module, set[Module]], start: Module) -> list[Module]:
    """The shortest way from a module back to itself, if there is one."""
    ways, seen = [[start]], set[Module]()
    for way in ways:
        for module in sorted(graph[way[-1]] - seen):
            if module == start:
                return [*way, start]
            seen.add(module)
            ways.append([*way, module])
    return []


def main() -> int:
    graph: dict[Module, set[Module]] = defaultdict(set)
    for module in SOURCES:
        for other in imports(module):
            depths = range(1, min(len(module), len(other)) + 1)
            ends = [(module[:n], other[:n]) for n in depths if module[:n] != other[:n]]
            if ends and tuple(map("/".join, ends[0])) not in ALLOWED:
                graph[ends[0][0]].add(ends[0][1])
    folders = sorted({module[:-1] for module in SOURCES})
    circles = [way for folder in folders if (way := circle(graph, folder))]
    for way in circles:
        print(" imports ".join("/".join(module) for module in way))
    return int(bool(circles))


if __name__ == "__main__":
    sys.exit(main())
