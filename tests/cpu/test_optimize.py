"""`optimize` changes the speed and nothing else. Without it, the model calls its modules as Llama does."""

import copy
import pickle
import platform

import pytest
import reference
import torch
from helpers import KernelLog, assert_close, error, llama_twin, python, random_ids, tiny_model
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM

from xpos_hf import XPosCache
from xpos_hf.cpu import linear, optimize
from xpos_hf.support.loading import load_for_inference

ONEDNN = "mkldnn._linear_pointwise.default"
plain_and_optimized = pytest.mark.parametrize("prepare", [lambda model: model, optimize], ids=["plain", "optimized"])


@pytest.fixture(autouse=True)
def even_for_small_layers(monkeypatch):
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(linear, "is_amd", lambda: True)
    monkeypatch.setattr(linear, "prefers_onednn", torch.backends.mkldnn.is_available)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


@torch.no_grad()
def inferred(model, ids):
    """The logits of a prompt of 20 tokens, and then token by token."""
    cache = XPosCache(model.config)
    return torch.cat([model(part, cache=cache).logits for part in (ids[:, :20], *ids[:, 20:].split(1, dim=1))], dim=1)


@pytest.mark.parametrize(("outputs", "is_shared"), [(24, True), (7, False)])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("tokens", [(1, 1), (8, 1), (3, 5), (17, 1), (0, 1)])
@torch.no_grad()
def test_each_matmul_gives_the_layers_own_result(outputs, is_shared, bias, tokens):
    layer, states = nn.Linear(10, outputs, bias), torch.randn(tokens[0], 6, 20)[:, -tokens[1] :, ::2]
    with KernelLog() as log:
        output = optimize(nn.Sequential(layer))(states)
    torch.testing.assert_close(output, layer(states))
    assert ("aten.bmm.default" in log.names) == (is_shared and tokens[0] in (1, 3, 8))
    assert (ONEDNN in log.names) == (tokens[0] == 17 and torch.backends.mkldnn.is_available())


@pytest.mark.parametrize("tokens", [1, 2])
@torch.no_grad()
def test_other_processors_keep_the_default_for_one_token(monkeypatch, tokens):
    monkeypatch.setattr(linear, "is_amd", lambda: False)
    with KernelLog() as log:
        optimize(nn.Sequential(nn.Linear(10, 24)))(torch.randn(tokens, 10))
    assert ("aten.bmm.default" in log.names) == (tokens > 1)


@pytest.mark.parametrize(
    "fields",
    [
        {"num_sink_tokens": 2, "tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True, "qk_norm": True, "intermediate_size": 47},
        {"retention_layers": [0], "position_embedding_type": "alibi"},
    ],
)
def test_inference_and_gradients_match_the_reference(fields):
    model, ids = optimize(tiny_model(**fields)), random_ids(26)
    assert_close(inferred(model, ids[None])[0], reference.logits(model, ids))
    reference.assert_matches(model, ids)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_run_as_before(dtype):
    plain, fast, ids = tiny_model(), optimize(tiny_model()), random_ids(1, 26)
    with torch.autocast("cpu", dtype):
        assert torch.equal(inferred(fast, ids), inferred(plain, ids))
    assert torch.equal(inferred(fast.to(dtype), ids), inferred(plain.to(dtype), ids))


def test_nothing_steps_in_unasked_and_the_commands_ask(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    for model, is_fast in (
        (AutoModelForCausalLM.from_pretrained(tmp_path), False),
        (load_for_inference(tmp_path), True),
    ):
        with KernelLog() as log, torch.no_grad():
            model(random_ids(1, 20))
        assert ("aten.mm.default" not in log.names) == is_fast or not torch.backends.mkldnn.is_available()


def test_the_weights_and_the_saved_files_stay_the_same(tmp_path):
    model = tiny_model(tie_word_embeddings=True)
    before = model.state_dict(keep_vars=True)
    model.save_pretrained(tmp_path / "plain")
    assert optimize(optimize(model)) is model
    assert [*map(id, model.state_dict(keep_vars=True).values())] == [*map(id, before.values())]
    assert [*model.state_dict()] == [*before]
    model.save_pretrained(tmp_path / "fast")
    plain, fast = ({x.name: x.read_bytes() for x in (tmp_path / name).iterdir()} for name in ("plain", "fast"))
    assert plain == fast
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(inferred(twin, random_ids(1, 22)), inferred(model, random_ids(1, 22)))


@plain_and_optimized
@pytest.mark.parametrize("cached", [0, 39])
@pytest.mark.parametrize("along", ["inputs_embeds", "model.layers.0.mlp.up_proj.weight", "lm_head.weight"])
@torch.no_grad()
def test_a_forward_derivative_is_that_of_finite_differences(prepare, cached, along):
    """Eager, since torch's fused attention has no forward derivative, for Llama either."""

    def logits(model, point):
        embeds, weights = (point, {}) if along == "inputs_embeds" else (inputs.to(point), {along: point})
        options = {"cache": XPosCache(model.config), "logits_to_keep": 1}
        for part in filter(torch.numel, embeds.tensor_split([cached], dim=1)):
            output = torch.func.functional_call(model, weights, (), options | {"inputs_embeds": part})
        return output.logits

    model, exact = prepare(tiny_model(attn_implementation="eager")), tiny_model().double()
    inputs = model.model.embed_tokens(random_ids(1, 40))
    point = inputs if along == "inputs_embeds" else model.get_parameter(along).detach()
    direction = torch.randn(point.shape, generator=torch.Generator().manual_seed(0))
    _, tangent = torch.func.jvp(lambda point: logits(model, point), (point,), (direction,))
    above, below = (logits(exact, point.double() + step * direction.double()) for step in (1e-6, -1e-6))
    assert_close(tangent, (above - below) / 2e-6)


CHANGES = [
    *("a strided bias", "a transposed weight", "a weight as a buffer", "a function as the activation"),
    *("forward on the class", "forward on the instance", "a pre-hook", "a compiled layer", "an adapter"),
    *("", "self_attn", "self_attn.k_proj", "input_layernorm", "mlp", "mlp.gate_proj", "mlp.act_fn"),
]


def doubled(output):
    return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output


def change(model, kind, monkeypatch):
    layer = model.model.layers[0]
    up, stock = layer.mlp.up_proj, nn.Linear.forward
    match kind:
        case "a strided bias":
            up.bias = nn.Parameter(torch.linspace(-1, 1, 96)[::2])
        case "a transposed weight":
            up.weight = nn.Parameter(2 * up.weight.T.contiguous().T)
        case "a weight as a buffer":
            weight = 2 * up.weight.detach()
            del up.weight
            up.register_buffer("weight", weight)
        case "a function as the activation":
            del layer.mlp.act_fn
            layer.mlp.act_fn = torch.relu
        case "forward on the class":
            monkeypatch.setattr(nn.Linear, "forward", lambda self, states: stock(self, states).tanh())
        case "forward on the instance":
            up.forward = lambda states: 2 * stock(up, states)
        case "a pre-hook":
            up.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
        case "a compiled layer":
            layer.mlp.compile(backend=lambda graph, _: lambda *inputs: doubled(tuple(graph(*inputs))))
        case "an adapter":
            torch.manual_seed(0)
            get_peft_model(model, LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
        case hooked:
            layer.get_submodule(hooked).register_forward_hook(lambda _, inputs, output: doubled(output))
    return model


@pytest.mark.parametrize("order", ["plain", "changed first", "optimized first"])
@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_to_the_modules_does_what_it_does_in_llama(kind, order, monkeypatch):
    torch.compiler.reset()
    model, ids = tiny_model(position_embedding_type="rope", training_length=32), random_ids(1, 24)
    llama, unchanged = llama_twin(model), inferred(model, ids)
    model = change(optimize(model) if order == "optimized first" else model, kind, monkeypatch)
    logits = inferred(optimize(model) if order == "changed first" else model, ids)
    assert_close(logits, (llama if kind == "forward on the class" else change(llama, kind, monkeypatch))(ids).logits)
    assert error(logits, unchanged) > 1e-2


@plain_and_optimized
@torch.no_grad()
def test_layers_in_training_mode_drop_attention_in_every_step(prepare):
    model, ids = prepare(tiny_model(attention_dropout=0.5)), random_ids(1, 24)
    cache = model(ids[:, :-1]).cache
    model.model.layers.train()
    steps = [model(ids[:, -1:], cache=copy.deepcopy(cache)).logits for _ in range(2)]
    assert error(*steps) > 1e-2


PAGES_TAKEN_ANEW = """
import resource, torch
from xpos_hf.cpu import optimize

def least_faults():
    counts = []
    for _ in range(20):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        [bytearray(2**21) for _ in range(20)]
        counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return min(counts)

plain = least_faults()
optimize(torch.nn.Identity())
print(plain, least_faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It is glibc that hands the pages back.")
def test_freed_memory_is_used_again():
    plain, optimized = map(int, python("-c", PAGES_TAKEN_ANEW).stdout.split())
    assert optimized <= plain // 10
