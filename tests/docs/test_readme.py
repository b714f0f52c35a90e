"""The README's examples run as they are printed, on the models that they name, and print what it says."""

import doctest
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from helpers import python
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"(?ms)^```(python|bash)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", README)
BORDER = "-- the next example --\n"


def assert_prints(expected, actual):
    """In what is expected, `...` stands for any text."""
    assert doctest.OutputChecker().check_output(expected.strip(), actual.strip(), doctest.ELLIPSIS), actual


def run_shell(phrase, folder, **env):
    [(code, expected)] = [(code, text) for kind, code, text in BLOCKS if kind == "bash" and phrase in code]
    env = os.environ | env | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = ["bash", "-euo", "pipefail", "-c", code.removeprefix("pip install . && ")]
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, encoding="utf-8", check=False)
    assert result.returncode == 0, result.stderr
    assert_prints(expected, result.stdout)


def test_every_example_but_the_test_command_says_what_it_prints():
    assert [code for _, code, text in BLOCKS if not text] == ['pip install -e ".[dev]" && pytest\n']
    assert [kind for kind, _, _ in BLOCKS] == ["bash"] * 2 + ["python"] * 4 + ["bash"]
    assert 'pip install --quiet -e ".[dev]" && pytest' in (ROOT / ".ci/run").read_text()


def test_the_versions_are_those_that_pip_installs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    python_version = re.search(r"Python (\S+) or later", README)[1]
    torch_version, oldest, newest = re.search(
        r"torch \((\S+) or later\), Transformers \((\S+) to 5\.(\d+)", README
    ).groups()
    assert project["requires-python"] == f">={python_version}"
    assert project["dependencies"][:2] == [
        f"torch>={torch_version}.0",
        f"transformers>={oldest}.0,<5.{int(newest) + 1}",
    ]
    assert f"\n## {project['version']}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_first_command_works_offline(tmp_path):
    run_shell("generate demo", tmp_path, HF_HUB_OFFLINE="1")


@pytest.mark.slow
def test_the_four_jobs(hub, tmp_path):
    jobs = [(code, text) for kind, code, text in BLOCKS if kind == "python"]
    script = f"print(end={BORDER!r})\n".join(code for code, _ in jobs)
    outputs = python("-c", script, env=hub.env, cwd=tmp_path).stdout.split(BORDER)
    for (_, expected), actual in zip(jobs, outputs, strict=True):
        if loss := re.search(r"loss: (\d\.\d)", expected):  # The text differs a little between versions of Python.
            assert float(re.search(r"Mean training loss: (\S+)", actual)[1]) == pytest.approx(float(loss[1]), abs=0.25)
        else:
            assert_prints(expected.replace("https://huggingface.co", hub.url), actual)
    assert int(re.search(r"After ([\d,]+)", outputs[1])[1].replace(",", "")) > 4 * 32_768

    assert hub.private == {"your-name/my-model"}
    loading = """import sys; sys.modules["xpos_hf"] = None
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
save_file(AutoModelForCausalLM.from_pretrained("your-name/my-model", trust_remote_code=True).state_dict(), "loaded")"""
    python("-c", loading, env=hub.env, cwd=tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "loaded"), load_file(tmp_path / "my-model/model.safetensors"))


@pytest.mark.download
def test_converting_and_asking(tmp_path):
    run_shell("xpos-hf convert", tmp_path, PYTHONUTF8="1")
