"""The public docstrings are complete, their examples print what they say, and docs/api.md is made from them."""

import doctest
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import SHAPE, sentences, write
from transformers import LlamaConfig, LlamaForCausalLM

ROOT = Path(__file__).parents[2]
api = SimpleNamespace(**runpy.run_path(ROOT / "scripts/api_reference.py"))
OBJECTS = {name: value for _, name, value in api.public_objects()}
MEMBERS = {name: member for pair in OBJECTS.items() for name, member in api.members_of(*pair)}


def test_the_page_is_current():
    assert api.PAGE.read_text(encoding="utf-8") == api.render(), "Run `python -m scripts.api_reference`."


def test_the_page_has_all_that_is_public():
    listed = (ROOT / "tests/released/interface.txt").read_text()
    names = set(re.findall(r"(?m)^xpos_hf(?:\.[a-z]+)?\.(\w+)$", listed)) - {"main", "DEMO_MODEL"}
    methods = set(re.findall(r"(?m)^xpos_hf\S*\.([A-Z]\w+\.(?!forward)[a-z]\w+)\(", listed))
    assert (len(names) > 25, len(methods) > 10) == (True, True)
    assert names <= OBJECTS.keys()
    assert methods <= MEMBERS.keys()


@pytest.mark.parametrize("name", [*OBJECTS, *MEMBERS])
def test_a_docstring_describes_every_argument(name):
    value = (OBJECTS | MEMBERS)[name]
    sections = api.sections_of(value)
    items = re.findall(r"(?m)^(\S[^:]*):", sections.get("Args", "") + "\n" + sections.get("Attributes", ""))
    described = {word for item in items for word in re.findall(r"\w+", item)}
    assert sections[""]
    assert [x.name for x in api.arguments_of(value) if x.name not in described] == []
    assert name in MEMBERS or ">>>" in sections["Example"]


@pytest.mark.parametrize("name", [name for name, x in (OBJECTS | MEMBERS).items() if ">>>" in (x.__doc__ or "")])
def test_an_example_prints_what_it_says(name, tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = sentences(3, words=7500)
    write(tmp_path, {"book.txt": texts[0]})
    write(tmp_path / "my-texts", {f"{index}.txt": text for index, text in enumerate(texts)})
    LlamaForCausalLM(LlamaConfig(**SHAPE | {"vocab_size": 300})).save_pretrained("my-llama")
    tokenizer.save_pretrained("my-llama")
    example = doctest.DocTestParser().get_doctest((OBJECTS | MEMBERS)[name].__doc__, {}, name, None, 0)
    report = []
    results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example, out=report.append)
    assert results.failed == 0, "".join(report)
    assert results.attempted > 0
