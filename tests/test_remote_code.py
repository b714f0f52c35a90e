import ast
import sys

import torch
from helpers import WITHOUT_PACKAGE, python, random_ids, tiny_model

LOAD_SAVE_LOAD = """
import shutil, torch
from transformers import AutoModel, AutoModelForCausalLM

ids, logits, states, generated = torch.load("expected.pt")
torch.testing.assert_close(AutoModel.from_pretrained("a", trust_remote_code=True)(ids).last_hidden_state, states)
AutoModelForCausalLM.from_pretrained("a", trust_remote_code=True).save_pretrained("c")
shutil.rmtree("a")
model = AutoModelForCausalLM.from_pretrained("c", trust_remote_code=True)
torch.testing.assert_close(model(ids).logits, logits)
assert torch.equal(model.generate(ids, max_new_tokens=9), generated)

del sys.modules["xpos_hf"]
import xpos_hf

assert not {"datasets", "matplotlib", "xpos_hf.cli"} & sys.modules.keys()
assert torch.equal(model.generate(ids, max_new_tokens=9, cache=xpos_hf.XPosCache(model.config)), generated)
"""


def test_a_saved_folder_loads_and_saves_again_without_the_package(tmp_path):
    model, ids = tiny_model(retention_layers=[0], num_sink_tokens=2, tie_word_embeddings=True), random_ids(1, 21)
    model.save_pretrained(tmp_path / "a")
    expected = ids, model(ids).logits, model.model(ids).last_hidden_state, model.generate(ids, max_new_tokens=9)
    torch.save(expected, tmp_path / "expected.pt")
    python("-c", WITHOUT_PACKAGE + LOAD_SAVE_LOAD, cwd=tmp_path, env={"HF_HOME": str(tmp_path / "home")})
    assert (tmp_path / "c" / "model.safetensors").is_file()


def test_saved_code_imports_only_torch_transformers_and_itself(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    nodes = [node for file in tmp_path.glob("*.py") for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))]
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.level == 0}
    assert {name.split(".")[0] for name in imported} - sys.stdlib_module_names == {"torch", "transformers"}
