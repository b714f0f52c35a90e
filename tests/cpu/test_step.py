"""The compiled step's logic, with its graphs run uncompiled. test_step_compiling.py compiles them."""

import copy
import inspect
import logging
import pickle

import pytest
import reference
import torch
from helpers import as_if_wide, assert_close, error, left_padded, llama_twin, random_ids, tiny_model
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from stepping import in_parts, spied_steps
from test_optimize import CHANGES, change
from torch import nn

from xpos_hf import DEMO_MODEL, XPosAttention, XPosCache, XPosForCausalLM
from xpos_hf.cpu import linear, mixed, optimize
from xpos_hf.cpu.step import compiled_forward, drafting
from xpos_hf.cpu.step.graphs import Graph
from xpos_hf.cpu.step.library import SIZES
from xpos_hf.model.modeling_xpos import XPosMLP
from xpos_hf.serve.cache_rows import CacheRows
from xpos_hf.support.loading import load_tokenizer

KINDS = [
    {},
    {"num_sink_tokens": 2, "tie_word_embeddings": True, "position_embedding_type": "rope"},
    {"attention_bias": True, "mlp_bias": True, "qk_norm": True, "num_key_value_heads": 4},
    {"global_layers": [1], "num_sink_tokens": 1},
    {"global_layers": [0], "global_key_shift": False, "global_head_dim": 8},
]
each_kind = pytest.mark.parametrize("fields", KINDS, ids=str)


class Uncompiled:
    def __init__(self, shapes, waits):
        self.shapes = shapes
        graphs = {shape: Graph(shape) for shape in shapes}
        self.calls = [lambda inputs, graph=graphs[shape]: self.run(graph, inputs) for shape in shapes]

    @staticmethod
    def run(graph, inputs):
        assert all(x.is_contiguous() for x in inputs), "Machine code would misread it."
        return graph(*inputs)

    def serves(self, shapes):
        return shapes == self.shapes

    def size_for(self, tokens):
        return next(size for size in SIZES if size >= tokens)

    def graphs(self, size):
        return self.calls


@pytest.fixture(autouse=True, scope="module")
def uncompiled():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled_forward, "Library", Uncompiled)
        yield


@pytest.fixture
def steps():
    with spied_steps() as spy:
        yield spy


def compiled(model, **options):
    return optimize(copy.deepcopy(model), compile=True, **options)


@each_kind
@pytest.mark.parametrize("lengths", [[1] * 20, [19, 1, 3, 1, 8, 2, 5, 16, 1], [62, 1, 1, 1, 1, 70, 1]], ids=len)
def test_steps_of_any_length_match_the_reference_past_two_blocks(fields, lengths, steps):
    model, ids = tiny_model(**fields), random_ids(1, sum(lengths))
    assert_close(in_parts(compiled(model), ids, lengths)[0], reference.logits(model, ids[0]))
    assert steps.call_count > len(lengths) // 2


@settings(max_examples=40)
@given(st.sampled_from(KINDS), st.integers(1, 4), st.lists(st.integers(1, 4), min_size=1, max_size=8), st.integers(0))
def test_padding_anywhere_and_packed_documents_match_the_reference(fields, rows, lengths, seed):
    model, lengths, chance = tiny_model(**fields), [7, *lengths], torch.Generator().manual_seed(seed % 2**32)
    ids = random_ids(rows, sum(lengths), seed=seed % 2**32)
    is_real, opens = (torch.rand(ids.shape, generator=chance) < share for share in (0.8, 0.1))
    is_real[:, 3] = True
    count = is_real.cumsum(1) - 1
    positions = (count - (count * (opens & is_real)).cummax(1).values).clamp(min=0)
    with spied_steps() as steps:
        logits = in_parts(compiled(model), ids, lengths, attention_mask=is_real.long(), position_ids=positions)
    assert steps.call_count == len(lengths) - 1
    assert logits.isfinite().all()
    for row, real in enumerate(is_real):
        assert_close(logits[row, real], reference.logits(model, ids[row, real], positions[row, real].tolist()))


@pytest.mark.parametrize("name", ["gelu_pytorch_tanh", "relu2"])
def test_other_activation_functions_match_the_eager_model(name, steps):
    model, ids = tiny_model(hidden_act=name), random_ids(1, 12)
    assert_close(in_parts(compiled(model), ids, [9, 1, 2]), model(ids).logits)
    assert steps.call_count == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_are_computed_with_as_in_fp32(dtype, monkeypatch, steps):
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(mixed, "has_fp16_kernel", lambda: True)
    model, ids = tiny_model(mlp_bias=True, global_layers=[1]).to(dtype), random_ids(1, 30)
    fast = compiled(model, mixed_precision=True)
    assert fast.lm_head.weight.dtype == torch.float16
    assert_close(in_parts(fast, ids, [20] + [1] * 10)[0], reference.logits(model, ids[0]))
    assert steps.called


@each_kind
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 5}, {"do_sample": True}, {"prefill_chunk_size": 4}],
    ids=str,
)
def test_generate_gives_the_eager_tokens(fields, options, steps):
    model, outputs = tiny_model(**fields), []
    rows = [random_ids(6).repeat(4), random_ids(5, seed=1)]
    ids, mask = left_padded(rows if "num_beams" in options else rows[:1])
    for each in (model, compiled(model)):
        torch.manual_seed(0)
        outputs.append(each.generate(ids, attention_mask=mask, max_new_tokens=30, pad_token_id=0, **options))
    assert torch.equal(*outputs)
    assert steps.called


@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"reread_tokens": 4}], ids=str)
def test_a_static_cache_rereading_and_wide_blocks_give_the_eager_tokens(options, steps):
    model, ids = tiny_model(num_sink_tokens=1), random_ids(1, 10).repeat(1, 4)
    with as_if_wide():
        outputs = [x.generate(ids, max_new_tokens=20, **options) for x in (model, compiled(model))]
    assert torch.equal(*outputs)
    assert steps.called


def test_an_assistant_and_an_early_exit_give_the_greedy_tokens():
    model, ids = tiny_model(), random_ids(1, 20)
    expected = model.generate(ids, max_new_tokens=20)
    for options in ({"assistant_model": compiled(tiny_model(seed=1))}, {"assistant_early_exit": 1}):
        assert torch.equal(compiled(model).generate(ids, max_new_tokens=20, **options), expected)


@torch.no_grad()
def test_the_servers_rows_have_their_own_lengths_and_keep_a_nan_to_themselves(steps):
    model, ids, lengths = tiny_model(num_sink_tokens=1), random_ids(3, 40), [2, 9, 30]
    expected = torch.stack([reference.logits(model, x)[at : at + 10] for x, at in zip(ids, lengths, strict=True)])
    model.model.embed_tokens.weight[0] = torch.nan
    ids[1, 9] = 0
    fast, batch = compiled(model), CacheRows()
    caches = [fast(x[None, :at]).cache for x, at in zip(ids, lengths, strict=True)]
    logits = []
    for step in range(10):
        batch.hold(caches)
        logits.append(fast(ids[range(3), torch.tensor(lengths) + step, None], cache=batch, logits_to_keep=1).logits)
    assert_close(torch.cat(logits, dim=1)[::2], expected[::2])
    assert steps.call_count == 10


@each_kind
def test_drafts_save_steps_and_change_no_logits_whether_right_or_wrong(fields, steps):
    model, text = tiny_model(**fields), random_ids(30)
    ids = torch.cat([text, text[:13], text[20:], text[3:9], random_ids(4, seed=1)])
    assert_close(in_parts(compiled(model), ids[None], [30] + [1] * 33)[0], reference.logits(model, ids))
    assert 10 < steps.call_count < 25


@pytest.mark.parametrize("between", ["crop", "copy", "a failed call", "a hook"])
@torch.no_grad()
def test_drafts_are_dropped_when_the_cache_or_the_model_changes(between):
    model, text = compiled(tiny_model(training_length=64)), random_ids(1, 20)
    ids, cache = text.repeat(1, 2), XPosCache(model.config)
    in_parts(model, ids[:, :30], [29, 1], cache)
    assert drafting.drafts_of(cache)._tokens[1] == ids[0, 30]
    if between == "crop":
        cache.crop(-3)
    elif between == "copy":
        cache = copy.deepcopy(cache)
    elif between == "a hook":
        model.lm_head.register_forward_hook(lambda _, inputs, output: 2 * output)
    else:
        with pytest.raises(ZeroDivisionError), cache.transaction():
            model(ids[:, 30:31], cache=cache)
            raise ZeroDivisionError
    whole = torch.cat([ids[:, : cache.get_seq_length()], ids[:, 30:33]], dim=1)
    assert_close(in_parts(model, ids[:, 30:33], 1, cache), model(whole).logits[:, -3:])


def test_a_trained_model_quotes_its_prompt_in_fewer_steps_and_the_same_words(steps):
    model = XPosForCausalLM.from_pretrained(DEMO_MODEL)
    start = "The lighthouse keeper's daughter counted seventeen grey"
    rest = " seals upon the northern rocks before breakfast, and wrote their number in her father's ledger."
    tokenizer = load_tokenizer(DEMO_MODEL)
    ids = tokenizer(f"{start}{rest}\n\n{'So they went home. ' * 20}\n\n{start}", return_tensors="pt").input_ids
    count = len(tokenizer(rest).input_ids)
    assert tokenizer.decode(compiled(model).generate(ids, max_new_tokens=count)[0, -count:]) == rest
    assert steps.call_count < count / 3


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("kind", CHANGES)
def test_a_changed_model_takes_the_eager_path_and_does_what_llama_does(kind, is_late, monkeypatch, steps):
    torch.compiler.reset()
    model, ids = tiny_model(position_embedding_type="rope", training_length=32), random_ids(1, 24)
    llama = llama_twin(model)
    if is_late:
        in_parts(model := compiled(model), ids, [23, 1])
        assert steps.called
    model = change(model, kind, monkeypatch)
    logits = in_parts(model if is_late else optimize(model, compile=True), ids, [20, 1, 3])
    assert_close(logits, (llama if kind == "forward on the class" else change(llama, kind, monkeypatch))(ids).logits)


class Doubled(XPosAttention):
    def forward(self, *args, **kwargs):
        return 2 * super().forward(*args, **kwargs)[0], None


@pytest.mark.parametrize(
    "kind", ["subclass", "patch", "eps", "global hook", "double", "new weights", "fewer words", "mask"]
)
@torch.no_grad()
def test_later_changes_count_too(kind, monkeypatch, request):
    model, ids = compiled(tiny_model()), random_ids(1, 24) % 40
    before = in_parts(model, ids, [20, 1, 3])
    match kind:
        case "subclass":
            model.model.layers[1].self_attn.__class__ = Doubled
        case "patch":
            monkeypatch.setattr(XPosMLP, "forward", lambda self, states: states)
        case "eps":
            model.model.layers[0].input_layernorm.eps = 1.0
        case "global hook":
            hook = nn.modules.module.register_module_forward_hook(lambda x, _, y: y + 1 if type(x) is XPosMLP else y)
            request.addfinalizer(hook.remove)
        case "double":
            model.double().lm_head.weight.mul_(2)
        case "new weights":
            model.load_state_dict(tiny_model(seed=1).state_dict(), assign=True)
        case "mask":
            model.config.blockwise = False
        case "fewer words":
            model.resize_token_embeddings(40)
    after = in_parts(model, ids, [20, 1, 3])
    assert_close(after, model(ids).logits)
    assert after.shape != before.shape or error(after, before) > 1e-2


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"retention_layers": [0]}, "retention"),
        ({"position_embedding_type": "alibi"}, "ALiBi"),
        ({"blockwise": False}, "full attention"),
        ({"lookback_keys": 2}, "look-back"),
        ({"hidden_act": "tanh"}, "tanh"),
    ],
)
def test_other_kinds_of_model_say_why_they_stay_eager(fields, reason, caplog, steps):
    model, ids = tiny_model(**fields), random_ids(1, 24)
    with caplog.at_level(logging.INFO, "xpos_hf"):
        assert_close(in_parts(compiled(model), ids, [20, 1, 3]), in_parts(model, ids, [20, 1, 3]))
    assert sum(reason in message for message in caplog.messages) == 1
    assert not steps.called


def test_calls_that_want_more_than_logits_stay_eager(steps):
    model, ids = compiled(tiny_model()), random_ids(1, 12)
    with torch.no_grad():
        cache = model(ids[:, :6]).cache
        assert len(model(ids[:, 6:7], cache=cache, output_hidden_states=True).hidden_states) == 3
        assert model(ids[:, 7:9], cache=cache, labels=ids[:, 7:9]).loss > 0
        assert type(model(ids[:, 9:10], cache=cache, return_dict=False)) is tuple
    assert model(ids[:, 10:11], cache=cache).logits.requires_grad
    assert not steps.called
    with pytest.raises(ValueError, match="needs an XPosForCausalLM"):
        optimize(llama_twin(tiny_model()), compile=True)


def test_an_adapter_that_is_added_later_is_used_by_generate():
    torch.manual_seed(0)
    models = [get_peft_model(x, LoraConfig(init_lora_weights=False)) for x in (tiny_model(), compiled(tiny_model()))]
    models[1].load_state_dict(models[0].state_dict())
    assert torch.equal(*(x.generate(random_ids(1, 9), max_new_tokens=12) for x in models))


@torch.no_grad()
def test_a_cache_of_the_wrong_shape_never_reaches_a_graph():
    model = compiled(tiny_model())
    cache = model(random_ids(1, 20)).cache
    cache.layers[1].tensors[0] = cache.layers[1].keys[:, :, :3]
    with pytest.raises(ValueError, match="damaged"):
        model(random_ids(1, 1), cache=cache)


def test_it_can_be_copied_and_saves_the_same_files(tmp_path, steps):
    plain, ids = tiny_model(), random_ids(1, 12)
    fast = optimize(compiled(plain), compile=True)
    assert inspect.signature(fast.forward) == inspect.signature(plain.forward)
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        twin.lm_head.weight.data *= 2
        assert_close(in_parts(twin, ids, [11, 1]), 2 * plain(ids).logits)
    assert steps.call_count == 2
    for name, model in {"plain": plain, "fast": fast}.items():
        model.save_pretrained(tmp_path / name)
    files = [{x.name: x.read_bytes() for x in (tmp_path / name).iterdir()} for name in ("plain", "fast")]
    assert files[0] == files[1]


def test_the_commands_take_compiled_steps_unless_told_not_to(command, monkeypatch, steps):
    arguments = "generate", DEMO_MODEL, "--prompt", "It was late in the", "--max-new-tokens", 8, "--device", "cpu"
    eager = command(*arguments)[:2]
    assert not steps.called
    monkeypatch.delenv("XPOS_COMPILE")
    assert command(*arguments)[:2] == eager
    assert steps.call_count == 7
