"""The documented examples run."""

import re
import shutil
from pathlib import Path

import pytest
from helpers import sentences
from transformers import AutoModelForCausalLM

ROOT = Path(__file__).parents[2]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_readme_example(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained, "xpos-demo")
    exec(examples("README.md")[0], {})
    assert capsys.readouterr().out.strip()


def test_training_with_ones_own_trainer_and_then_evaluating(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my-texts").mkdir()
    for index, text in enumerate(sentences(3, words=4200)):
        Path(f"my-texts/{index}.txt").write_text(text, encoding="utf-8")
    scope = {}
    exec(examples("docs/data.md")[0].replace("max_steps=1000", "max_steps=3, use_cpu=True"), scope)
    assert scope["trainer"].evaluate()["eval_loss"] < 5.6

    scope["model"] = AutoModelForCausalLM.from_pretrained("my-model")
    exec(examples("docs/evaluation.md")[0].replace("4096", "1100").replace("1024", "200"), scope)
    assert scope["sample"].tokens.shape == (3, 1101)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists()
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in (page.parent / target).read_text(encoding="utf-8").lower()
