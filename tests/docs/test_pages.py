"""The documented examples run."""

import re
import shutil
from pathlib import Path

import pytest
from helpers import CHAT_TEMPLATE, sentences
from transformers import AutoConfig

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# What makes an example take seconds. All else runs as it is printed.
SMALLER = {"max_steps=1000": "max_steps=3, use_cpu=True", "4096": "1100", "1024": "200"}


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def run_examples(trained, tmp_path, monkeypatch):
    """Runs a page's examples in order, where the folders that the pages speak of exist. Returns their variables."""
    monkeypatch.chdir(tmp_path)
    for name in ("xpos-demo", "my-model", "my-chat-model"):
        shutil.copytree(trained, name)
    Path("my-chat-model/chat_template.jinja").write_text(CHAT_TEMPLATE)
    Path("my-texts").mkdir()
    for index, text in enumerate(sentences(3, words=4200)):
        Path(f"my-texts/{index}.txt").write_text(text, encoding="utf-8")

    def run(page):
        scope = {}
        for code in examples(page):
            exec(re.sub("|".join(SMALLER), lambda match: SMALLER[match[0]], code), scope)
        return scope

    return run


OUTCOMES = {
    "README.md": lambda scope: scope["inputs"].input_ids.shape[1] > 100_000,
    "chat.md": lambda scope: len(scope["chat"].messages) == 3 and len(scope["results"]) == 2,
    "configuration.md": lambda scope: not scope["full"].config.blockwise,
    "deployment.md": lambda scope: scope["logits"].shape[1] == 300 and scope["small"].is_quantized,
    "data.md": lambda scope: scope["trainer"].evaluate()["eval_loss"] < 5.6,
    "evaluation.md": lambda scope: scope["sample"].tokens.shape == (3, 1101),
    "fine-tuning.md": lambda scope: (
        AutoConfig.from_pretrained("my-dpo-model").use_cache and scope["dpo"].state.global_step
    ),
    "generation.md": lambda scope: scope["cache"].get_seq_length() == scope["second"].shape[1] - 1,
    "lookback.md": lambda scope: scope["output"].shape[1] > 1100 and scope["model"].config.lookback_keys,
    "retention.md": lambda scope: len(scope["config"].retention_layers) == 6,
    "training.md": lambda scope: scope["model"].peft_config["default"].target_modules == {"q_proj", "v_proj"},
}


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_every_example_runs(page, run_examples):
    assert OUTCOMES[page.name](run_examples(page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", (page.parent / target).read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_reference_names_all_that_is_public():
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    listed = (ROOT / "tests/released/interface.txt").read_text()
    names = set(re.findall(r"(?m)^xpos_hf(?:\.[a-z]+)?\.(\w+)$", listed)) - {"main"}
    assert len(names) > 25
    assert not [name for name in names if not re.search(rf"[`.]{name}[`(]", page)]
