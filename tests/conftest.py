import os
import sys
import threading

import datasets
import pytest
import torch
from fake_hub import FakeHub
from helpers import QUICK, sentences, write_documents
from hypothesis import HealthCheck, Phase, settings

from xpos_hf import cli
from xpos_hf.data import train_tokenizer
from xpos_hf.training import load_recipe, train

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # Shrinking a failure takes minutes with a model in the loop.
    max_examples=int(os.environ.get("XPOS_TEST_EXAMPLES", "100")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Results must not depend on the processor, and no command may leave a compiler running. tests/cpu turns both on.
os.environ |= {"XPOS_CPU_BF16": "0", "XPOS_COMPILE": "0"}

if "PYTEST_XDIST_WORKER" in os.environ:  # Each worker has one core, and so do the processes that it starts.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def own_dataset_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", folder)
        patch.setenv("HF_DATASETS_CACHE", str(folder))
        yield


@pytest.fixture(scope="session")
def tokenizer():
    return train_tokenizer(sentences(200), vocab_size=300)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("corpus") / "corpus.jsonl", sentences(60, words=150))


@pytest.fixture(scope="session")
def trained(tmp_path_factory, corpus):
    """A finished run. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("runs") / "quick"
    train(load_recipe("tiny", QUICK), corpus, folder)
    return folder


@pytest.fixture
def hub(tmp_path):
    """A loopback Hub. The client reads its address on import, so use it in a new process, with `hub.env`."""
    with FakeHub() as server:
        server.env = {"HF_ENDPOINT": server.url, "HF_TOKEN": "hf_test", "HF_HOME": str(tmp_path / "home")}
        server.env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `xpos-hf` in this process, and returns its exit code, output and errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["xpos-hf", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code or 0, *capsys.readouterr()

    return run
