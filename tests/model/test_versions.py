"""Code that meets a Transformers that it cannot work with names the versions, and says what to do."""

import pytest
import transformers
from helpers import WITHOUT_PACKAGE, python, random_ids, tiny_model
from transformers import GenerationMixin

from xpos_hf.model import compat, generation

HOOK = "_prepare_cache_for_generation"
ADVICE = rf"Transformers 5\.24 to 5\.27, and {transformers.__version__} is installed\. Run `pip install"


@pytest.mark.parametrize("use_cache", [True, False])
def test_the_cache_hook_is_gone(monkeypatch, use_cache):
    monkeypatch.delattr(GenerationMixin, HOOK)
    with pytest.raises(RuntimeError, match=ADVICE):
        tiny_model().generate(random_ids(1, 5), max_new_tokens=2, use_cache=use_cache)


def test_the_cache_hook_is_there_but_ours_is_not_called(monkeypatch):
    monkeypatch.delattr(generation.XPosGenerationMixin, HOOK)
    with pytest.raises(RuntimeError, match=ADVICE):
        tiny_model().generate(random_ids(1, 5), max_new_tokens=2)


@pytest.mark.parametrize("is_newer", [True, False])
@pytest.mark.parametrize("use", [lambda x: x(random_ids(1, 5)), lambda x: x.generate(random_ids(1, 5), max_length=7)])
def test_anything_else_that_moves_is_blamed_only_on_an_untested_version(monkeypatch, is_newer, use):
    model = tiny_model()
    monkeypatch.setattr(compat, "TRANSFORMERS_IS_NEWER", is_newer)
    monkeypatch.delattr(transformers.modeling_outputs, "BaseModelOutputWithPast")
    with pytest.raises(AttributeError, match="BaseModelOutputWithPast") as caught:
        use(model)
    assert str(caught.value).count("pip install") == is_newer


LOAD = """
import transformers, transformers.activations
from transformers import AutoModelForCausalLM
transformers = sys.modules["transformers"]
{change}
AutoModelForCausalLM.from_pretrained(".", trust_remote_code=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("change", ["transformers.__version__ = '5.17.0'", "del transformers.activations.ACT2FN"])
def test_a_checkpoint_says_so_when_it_is_loaded(tmp_path, change):
    tiny_model().save_pretrained(tmp_path)
    code = WITHOUT_PACKAGE + LOAD.format(change=change)
    errors = python("-c", code, cwd=tmp_path, env={"HF_HOME": str(tmp_path / "home")}, check=False).stderr
    assert errors.splitlines()[-1].startswith("ImportError")
    assert "5.24 to 5.27" in errors.splitlines()[-1]
