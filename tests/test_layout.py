"""One name means one thing, and imports run one way."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

from helpers import python

import xpos_hf

PACKAGE = Path(xpos_hf.__file__).parent
TREES = {file.relative_to(PACKAGE): ast.parse(file.read_text(encoding="utf-8")) for file in PACKAGE.rglob("*.py")}


def repeated(names):
    return [name for name, count in Counter(names).items() if count > 1]


def test_no_two_files_or_classes_share_a_name():
    assert repeated(file.name for file in TREES) == ["__init__.py"]
    classes = [node for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)]
    assert repeated(node.name.lstrip("_") for node in classes) == []


def folders_imported_by(file):
    for node in ast.walk(TREES[file]):
        if isinstance(node, ast.ImportFrom):
            start = ["xpos_hf", *file.parts[: len(file.parts) - node.level]] if node.level else []
            path = [*start, *(node.module.split(".") if node.module else ())]
            if path[0] == "xpos_hf":
                yield from path[1:2] or (alias.name for alias in node.names)


def test_imports_run_one_way():
    imports = {folder.name: set() for folder in PACKAGE.iterdir() if (folder / "__init__.py").exists()}
    for file in TREES:
        if (folder := file.parts[0]) in imports:
            imports[folder] |= imports.keys() & set(folders_imported_by(file)) - {folder}
    TopologicalSorter(imports).prepare()  # It raises if there is a cycle.
    assert imports["model"] == set()
    assert imports["cpu"] | imports["text"] | imports["support"] == {"model", "cpu"}
    assert not any("cli" in imported for imported in imports.values())


def test_a_chat_needs_no_datasets():
    python("-c", "import sys, xpos_hf.cli.chatting, xpos_hf.serve.server; assert 'datasets' not in sys.modules")
