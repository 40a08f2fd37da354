"""Imports point down the list in docs/development.md."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import probes

PACKAGE = Path(probes.__file__).parent
COMMANDS = ["leak", "trainer", "data", "ab", "census", "compare", "render", "guard"]
FOLDERS = ["plugins", "studies", "training", "report", "diagnosis", "repair", "explain", "loss", "evidence"]
FOLDERS += ["models", "packing"]
ORDER = ["__init__", *COMMANDS, "pytest_plugin", "cli", *FOLDERS, "codes", "results", "measures", "errors"]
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
        assert library != "captum" or own == "explain"


def test_no_module_is_named_like_a_public_name():
    assert not set(ORDER) & set(probes.__all__)
