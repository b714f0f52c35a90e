import re
import shutil

import pytest
from helpers import QUICK
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from xpos_hf.evaluation import evaluate
from xpos_hf.hub.evaluation_section import add_results
from xpos_hf.hub.model_index import Metric, Scores
from xpos_hf.hub.pushing import files_to_publish
from xpos_hf.training import load_recipe, train


def test_a_runs_card_is_complete(trained):
    card = ModelCard.load(trained / "README.md")
    assert (card.data.library_name, card.data.pipeline_tag, card.data.license) == (
        "transformers",
        "text-generation",
        None,
    )
    for fact in ("on: local text", "max_steps: 20", "Validation perplexity", "more than 48 tokens back"):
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
    add_results(tmp_path, "first")
    with (tmp_path / "README.md").open("a") as card:
        card.write("My notes\n")
    add_results(tmp_path, r"second \1")
    text = (tmp_path / "README.md").read_text()
    assert re.fullmatch(r"# Mine\n.*second \\1.*My notes\n", text, re.DOTALL)
    assert "first" not in text


@pytest.mark.parametrize("manifest", [True, False])
def test_an_evaluation_brings_its_plots_errors_and_metadata(trained, corpus, tmp_path, manifest):
    model = shutil.copytree(trained, tmp_path / "model")
    (model / "evaluation-perplexity.png").write_text("Mine")
    if not manifest:
        (model / "_manifest.json").unlink()
    for name, measures in (("first", ["recall"]), ("second", ["perplexity"])):
        options = {"lengths": [32], "distances": [4], "max_documents": 3, "update_card": True, "split": "train"}
        results = evaluate(model, corpus, tmp_path / name, measures=measures, **options)
    card, point = ModelCard.load(model / "README.md"), results["models"][0]["perplexity"]["32"]
    assert f"{point['perplexity']:.2f} ± {point['perplexity_error']:.2f}" in card.text
    values = {result.metric_name: result.metric_value for result in card.data.eval_results}
    assert values["Perplexity at 32 tokens (model)"] == round(point["perplexity"], 4)
    shown = set(re.findall(r"!\[.*\]\((.+)\)", card.text))
    assert shown == {name for name in files_to_publish(model, "a/b") if name.endswith(".png")}
    assert shown == {"loss.png", "evaluation-perplexity.png"} == {file.name for file in model.glob("*[!t].png")}
    assert (model / "evaluation-perplexity.kept.png").read_text() == "Mine"


def test_a_users_own_metadata_stays_as_written(tmp_path):
    theirs = "- task: {type: qa}\n    dataset: {type: a, name: b}\n    metrics: [{type: f1, value: 1}]"
    (tmp_path / "README.md").write_text(
        f"---\nmodel-index:\n- name: m\n  results:\n  {theirs}\n# Why\ntags: [x]\n---\nHi"
    )
    for value in (2, 3):
        add_results(tmp_path, "", scores=[Scores("a: b\n---", None, [Metric("perplexity", "P", value)])])
    card = ModelCard.load(tmp_path / "README.md")
    assert [(result.dataset_name, result.metric_value) for result in card.data.eval_results] == [
        ("b", 1),
        ("a: b\n---", 3),
    ]
    assert "# Why\ntags: [x]\n" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("HuggingFaceFW/fineweb-edu", "HuggingFaceFW/fineweb-edu"),
        ("corpus.jsonl", "corpus.jsonl"),
        ("Novels (example.org/a/b)", "Novels-example-org-a-b"),
        ("example.org/novels", "example-org-novels"),
        ("Bücher", "B-cher"),
        ("小説", "custom"),
        ("1 2 3 4 5 6 7 8 9", "1-2-3-4-5-6-7-8"),
    ],
)
def test_any_data_gets_an_id_that_the_hub_accepts(tmp_path, name, expected):
    (tmp_path / "README.md").write_text("---\ntags: [x]\n---\n")
    add_results(tmp_path, "", scores=[Scores(name, None, [Metric("perplexity", "P", 1)])])
    (result,) = ModelCard.load(tmp_path / "README.md").data.eval_results
    assert (result.dataset_type, result.dataset_name) == (expected, name)
