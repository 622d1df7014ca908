"""The files of a crate form no circle, and neither do its folders.

A file depends on each file whose item it names, through any re-exports. An `impl` block for another
file's type makes the two depend on each other. Unit tests do not count.
"""

import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

CRATES = Path(__file__).parent.parent / "crates"
WITHOUT_CIRCLES = ["cli", "engine", "hub", "images", "scheduler"]

# The public API goes from a model to a plan to a session, and from there back to the model.
ALLOWED_IMPLS = {(("plan",), "Model")}

NOT_CODE = re.compile(r"""//[^\n]*|r(#+)".*?"\1|"(?:\\.|[^"\\])*"|'\\?"'""", re.DOTALL)
USE = re.compile(r"^ *(pub(?:\(\w+\))? )?use ([^;]+);", re.MULTILINE)
IMPL = re.compile(r"^impl(?:<.*?>)? (?:(\w+)\S* for )?(\w+)[^{]*\{", re.MULTILINE)

Module = tuple[str, ...]


def paths_in(tree: str) -> list[str]:
    """`a::{b, c::{d, e}}` as `a::b`, `a::c::d` and `a::c::e`."""

    def spread(group: re.Match[str]) -> str:
        return ",".join(group[1] + item.strip() for item in group[2].split(",") if item.strip())

    while "{" in tree:
        tree = re.sub(r"([\w:]*)\{([^{}]*)\}", spread, tree)
    return [path.removesuffix("::self") for path in tree.split(",")]


class Crate:
    def __init__(self, sources: dict[str, str]) -> None:
        """`sources` has each file's text, by its path under `src`."""
        self.code: dict[Module, str] = {}
        self.imports: dict[Module, dict[str, str]] = {}
        self.reexports: set[tuple[Module, str]] = set()
        for file, text in sources.items():
            module = Path(re.sub(r"(^lib|^main|/mod)?\.rs$", "", file)).parts
            code = NOT_CODE.sub("", text).split("#[cfg(test)]\nmod tests {")[0]
            self.code[module], self.imports[module] = USE.sub("", code), {}
            for is_public, tree in USE.findall(code):
                for path in paths_in(tree):
                    name = re.split("::| as ", path)[-1]
                    self.imports[module][name] = path.split(" as ")[0]
                    if is_public:
                        self.reexports.add((module, name))

    def home(self, module: Module, path: str) -> Module:
        """The file that defines what `module` calls `path`."""
        for name in path.split("::"):
            if name in ("crate", "super", "self"):
                module = {"crate": (), "super": module[:-1], "self": module}[name]
            elif (*module, name) in self.code:
                module = (*module, name)
            elif self.imports[module].get(name, name).split("::")[0] != name:
                return self.home(module, self.imports[module][name])
            else:
                break
        return module

    def dependencies(self) -> Iterator[tuple[Module, Module]]:
        for module, code in self.code.items():
            named = set(re.findall(r"\w+(?:::\w+)+", code))
            for name, path in self.imports[module].items():
                if (module, name) not in self.reexports or re.search(
                    rf"\b{re.escape(name)}\b", code
                ):
                    named.add(path)
            yield from ((module, self.home(module, path)) for path in named)
            for trait, name in IMPL.findall(code):
                if f"trait {trait or '?'}" not in code and (module, name) not in ALLOWED_IMPLS:
                    yield self.home(module, name), module

    def circle(self) -> list[str]:
        """Each dependency counts between the outermost two files or folders that it joins."""
        graph: TopologicalSorter[str] = TopologicalSorter()
        for user, used in self.dependencies():
            if user != used:
                depth = next(n for n in range(1, 99) if user[:n] != used[:n])
                graph.add(*("/".join((*side, "mod.rs")[:depth]) for side in (used, user)))
        try:
            graph.prepare()
        except CycleError as error:
            return list(error.args[1])
        return []


@pytest.mark.parametrize("name", WITHOUT_CIRCLES)
def test_files_form_no_circle(name: str) -> None:
    folder = CRATES / name / "src"
    files = folder.rglob("*.rs")
    crate = Crate({file.relative_to(folder).as_posix(): file.read_text() for file in files})
    assert any(user != used for user, used in crate.dependencies())
    assert crate.circle() == []


@pytest.mark.parametrize(
    ("a", "circle"),
    [
        ("pub struct A;", set()),
        ("use crate::{B, c::C};", {"a", "b"}),
        ("fn f() { crate::b::inner::g() }", {"a", "b"}),
        ("use crate::c::C;\nimpl C {}", {"a", "c"}),
        ("// crate::B\n#[cfg(test)]\nmod tests { use crate::B; }", set()),
    ],
)
def test_a_circle_is_found_however_it_is_spelled(a: str, circle: set[str]) -> None:
    sources = {
        "lib.rs": "pub use a::A;\npub use b::B;",
        "a.rs": a,
        "b/mod.rs": "pub use inner::B;",
        "b/inner.rs": "use crate::A;\npub struct B(A);",
        "c.rs": "pub struct C;",
    }
    assert set(Crate(sources).circle()) == circle
