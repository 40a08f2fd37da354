"""Imports point down the list in docs/development.md."""

import ast
import re
from collections import Counter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import probes

PACKAGE = Path(probes.__file__).parent
COMMANDS = ["leak", "trainer", "data", "ab", "census", "compare", "render", "guard"]
FOLDERS = ["plugins", "studies", "training", "report", "diagnosis", "repair", "checks", "loss", "evidence"]
FOLDERS += ["models", "runtime", "dataset", "layout"]
ORDER = ["__init__", "__main__", *COMMANDS, "pytest_plugin", "cli", *FOLDERS]
ORDER += ["progress", "codes", "results", "measures", "errors"]
FILES = sorted(path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py"))


def imports(file):
    """(module, whether it is imported at the top level) for each import in the file."""
    tree, package = ast.parse((PACKAGE / file).read_text()), ".".join(["probes", *file.split("/")[:-1]])
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, node in tree.body) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((f"{base}.{alias.name}", node in tree.body) for alias in node.names)


@pytest.mark.parametrize("file", FILES)
def test_imports_point_down(file):
    own = file.split("/")[0].removesuffix(".py")
    allowed = {*ORDER[ORDER.index(own) :], "__version__"}
    for module, at_top in imports(file):
        library, _, inside = module.partition(".")
        layer = inside.partition(".")[0]
        shows_itself = (own, layer, at_top) == ("results", "report", False)
        assert library != "probes" or layer in allowed or shows_itself, module
        assert library != "captum" or file.startswith("diagnosis/explain/")


def test_no_module_is_named_like_a_public_name():
    assert not set(ORDER) & set(probes.__all__)


def type_names(file):
    """The public classes and type aliases that the file defines."""
    for node in ast.parse((PACKAGE / file).read_text()).body:
        if isinstance(node, ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign):
            yield from (target.id for target in node.targets if isinstance(target, ast.Name))


def test_no_type_name_has_two_meanings():
    names = Counter(name for file in FILES for name in type_names(file) if re.fullmatch(r"[A-Z][a-z]\w+", name))
    assert [name for name, count in names.items() if count > 1] == []
