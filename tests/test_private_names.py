"""Every private name of another library that the package uses, and the source that must still hold it.

One test fails when such a name moves, and the other when the package takes up a new one. The reasons stand beside
each use. What they do is tested with the feature that needs them.
"""

import ast
import importlib
import inspect
import re
import tomllib
from pathlib import Path

import pytest
import torch

import xpos_hf

MODELS, GENERATION = "transformers.modeling_utils", "transformers.generation.utils"

PRIVATE_NAMES = {
    "model/modeling_xpos.py": {"transformers.models.llama.modeling_llama": "_tied_weights_keys _tp_plan"},
    "model/pretrained.py": {
        MODELS: "_attn_implementation _auto_class _can_compile_fullgraph _check_and_adjust_attn_implementation "
        "_from_config _init_weights _keys_to_ignore_on_load_missing _keys_to_ignore_on_load_unexpected "
        "_no_split_modules _skip_keys_device_placement _supports_sdpa _adjust_missing_and_unexpected_keys"
    },
    "model/global_weights.py": {MODELS: "_is_hf_initialized"},
    "model/layout_choice.py": {MODELS: "_attn_implementation"},
    "model/configuration_xpos.py": {"transformers.modeling_rope_utils": "_validate_yarn_rope_parameters"},
    "model/saving.py": dict.fromkeys([MODELS, "transformers.configuration_utils"], "_get_files_timestamps"),
    "model/compat.py": {
        "transformers.models.auto.auto_factory": "_model_mapping",
        "torch": "_check",
        "torch.nn.parameter": "_make_subclass",
        "torch._library.fake_impl": "_shape_env",
        "torch.nn.modules.module": "_forward_hooks _forward_pre_hooks _backward_hooks _backward_pre_hooks",
    },
    "model/cache.py": {"torch": "_dynamo"},
    "model/trained_length.py": {"torch.autograd.graph": "_version"},
    "model/fingerprint.py": {"torch.nn.modules.module": "_modules _parameters", "torch.autograd.graph": "_version"},
    "model/generation.py": {
        GENERATION: "_get_candidate_generator _is_user_defined _mask_length _prepare_attention_mask_for_generation "
        "_prepare_cache_for_generation _prepare_position_ids_for_generation"
    },
    "check/accuracy.py": {"torch.utils.flop_counter": "_python_dispatch"},
    "cpu/linear.py": {"torch._inductor.fx_passes.mkldnn_fusion": "_linear_pointwise"},
    "cpu/processor.py": {"torch._inductor.fx_passes.mkldnn_fusion": "_linear_pointwise"},
    "cpu/step/compiled_forward.py": {MODELS: "_attn_implementation"},
    "cpu/step/compiler.py": {"torch": "_inductor"},
    "cpu/step/library.py": {"torch.export.pt2_archive._package": "_aoti"},
    "cpu/step/unchanged.py": {
        "torch.nn.modules.module": "_forward_hooks _forward_pre_hooks _global_forward_hooks _global_forward_pre_hooks"
    },
    "data/caching.py": {"datasets.arrow_dataset": "_fingerprint"},
    "hub/pushing.py": {"huggingface_hub.hf_api": "_validate_yaml"},
    "training/recipe/arguments.py": {"transformers.training_args": "_n_gpu"},
    "training/models.py": {"transformers.configuration_utils": "_attn_implementation"},
    "training/trainer.py": {
        "transformers.trainer": "_get_train_sampler _issue_warnings_after_load _maybe_log_save_evaluate "
        "_prepare_inputs _run_epoch _save _save_checkpoint _train_batch_size"
    },
    "vllm/pages.py": {"vllm.v1.core.single_type_kv_cache_manager": "_remove_blocks_in_range"},
    "serve/sampling.py": {GENERATION: "_get_logits_processor _prepare_generation_config _prepare_special_tokens"},
}
USES = [(x, module, name) for x, by in PRIVATE_NAMES.items() for module, names in by.items() for name in names.split()]

# A named tuple's, and those that our own classes share with their subclasses.
NOT_OF_A_LIBRARY = {"_asdict", "_fields", "_replace", "_merge", "_whole", "_room", "_likely_length"}
NOT_OF_A_LIBRARY |= {"_source", "_back_by", "_measure_from_own_blocks", "_mask"}
NOT_OF_A_LIBRARY |= {"_choose", "_make_drill", "_make_exercise", "_visible"}


def names_in_code(source):
    """Not those in comments or docstrings. A whole string counts, since `getattr` takes one."""
    fields = ("id", "attr", "name", "module", "value")
    values = (getattr(node, field, None) for node in ast.walk(ast.parse(source)) for field in fields)
    names = {value for value in values if isinstance(value, str)}
    return {part for name in names if re.fullmatch(r"[\w.]+", name) for part in name.split(".")}


def test_a_comment_does_not_count():
    source = '"""Calls _one."""\n# _two\nx._three = getattr(x, "_four")'
    assert names_in_code(source) == {"x", "_three", "getattr", "_four"}


@pytest.mark.parametrize(("file", "module", "name"), USES)
def test_it_has_not_moved(file, module, name):
    if module.startswith("vllm."):
        pytest.skip("Only one minor version of vLLM is allowed, and `.ci/vllm` tests with it.")
    assert name in names_in_code(inspect.getsource(importlib.import_module(module)))
    assert not name.endswith("_hooks") or hasattr(torch.nn.modules.module, f"_global{name.removeprefix('_global')}")


def test_each_of_those_libraries_has_an_upper_bound():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    required = [*project["dependencies"], *project["optional-dependencies"]["vllm"]]
    # Without datasets' name, a cache is only missed. A bound on torch would make pip replace a user's own build.
    needed = {module.split(".")[0] for _, module, _ in USES} - {"datasets", "torch"}
    assert needed == {x.partition(">")[0] for x in required if ",<" in x}


def private_names_in(source):
    """Those that it uses and does not define, defines and never uses, or passes on to `super()`."""
    nodes = list(ast.walk(ast.parse(source)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    used = {node.attr for node in attributes}
    members = [member for node in nodes if isinstance(node, ast.ClassDef) for member in node.body]
    declared = {x.name for x in members if isinstance(x, ast.FunctionDef | ast.AsyncFunctionDef)}
    declared |= {ast.unparse(x.targets[0]) for x in members if isinstance(x, ast.Assign)}
    declared |= {ast.unparse(x.target) for x in members if isinstance(x, ast.AnnAssign)}
    stored = {x.attr for x in attributes if isinstance(x.ctx, ast.Store) and ast.unparse(x.value) == "self"}
    inherited = {x.attr for x in attributes if ast.unparse(x.value) == "super()"}
    by_string = set(re.findall(r'(?:get|has)attr\(.*?, "(\w+)"', source) + re.findall(r'"(\w+_hooks)"', source))
    names = (used - declared - stored) | (declared - used) | inherited | by_string
    return {name for name in names if re.fullmatch(r"_[a-z]\w*", name)} - NOT_OF_A_LIBRARY


def test_no_other_is_used_and_nothing_walks_the_call_stack():
    package = Path(xpos_hf.__file__).parent
    sources = {x.relative_to(package).as_posix(): x.read_text(encoding="utf-8") for x in package.rglob("*.py")}
    found = {(file, name) for file, source in sources.items() for name in private_names_in(source)}
    assert found <= {(file, name) for file, _, name in USES}
    assert all(name in names_in_code(sources[file]) for file, _, name in USES)
    assert not any(re.search(r"walk_stack|_getframe|currentframe|inspect\.stack", x) for x in sources.values())
