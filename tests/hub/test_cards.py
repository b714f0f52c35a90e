import re

from helpers import QUICK
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from xpos_hf.hub import cards
from xpos_hf.training import load_recipe, train


def test_a_runs_card_is_complete(trained):
    card = ModelCard.load(trained / "README.md")
    assert (card.data.library_name, card.data.pipeline_tag, card.data.license) == (
        "transformers",
        "text-generation",
        None,
    )
    for fact in ("corpus.jsonl", "max_steps: 20", "Validation perplexity", "more than 48 tokens back"):
        assert fact in card.text
    assert not re.search(r"\{\{|\{%|More Information|None|had not finished", card.text)
    assert str(trained.parent) not in card.content


def test_names_stay_text(corpus, tmp_path):
    name = "a: [b](c) <i>*d* {{ 7 * 7 }} ``` '\" #|"
    fields = {"card.license": f"{name}\n---\ntags: x", "card.data_name": name, "card.notes": f"# {name}"}
    train(load_recipe("tiny", QUICK | fields | {"training.max_steps": 1}), corpus, tmp_path / name)
    card = ModelCard.load(tmp_path / name / "README.md")
    assert card.data.license == f"{name} --- tags: x"
    tokens = MarkdownIt().parse(card.text)
    lines = [token.children for token in tokens if token.children]
    plain = ["".join(child.content for child in line) for line in lines if {c.type for c in line} == {"text"}]
    assert {name, f"Trained from scratch on: {name}", f"# {name}"} <= set(plain)
    scope = {}
    exec(re.search("^model_name.*", next(t.content for t in tokens if t.info == "python"), re.MULTILINE)[0], scope)
    assert scope["model_name"] == name


def test_results_replace_earlier_ones_and_nothing_else(tmp_path):
    (tmp_path / "README.md").write_text("# Mine\n")
    cards.add_results(tmp_path, "first")
    with (tmp_path / "README.md").open("a") as card:
        card.write("My notes\n")
    cards.add_results(tmp_path, r"second \1")
    text = (tmp_path / "README.md").read_text()
    assert re.fullmatch(r"# Mine\n.*second \\1.*My notes\n", text, re.DOTALL)
    assert "first" not in text
