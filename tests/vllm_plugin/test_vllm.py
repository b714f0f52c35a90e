"""The plugin in the real vLLM: all log-probabilities, against the float64 reference. Run these with `.ci/vllm`."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import mistral_common
import openai
import pytest
import reference
import torch
from helpers import CHAT_TEMPLATE, SHAPE, random_ids, sentences, tiny_model
from transformers import AutoTokenizer, MistralConfig, MistralForCausalLM
from transformers.integrations.mistral import convert_tekken_tokenizer
from vllm import LLM, EngineArgs, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import get_quantization_config

from xpos_hf import XPosForCausalLM
from xpos_hf.convert import convert
from xpos_hf.vllm import decoder as plugin

ON_GPU = torch.cuda.is_available()

# The wheel for CUDA has none of vLLM's own operations for a CPU.
ON_A_CPU = {"compilation_config": {"custom_ops": ["none"]}, "kernel_config": {"enable_jit_warmup": False}}
SMALL = {"max_num_seqs": 4, "kv_cache_memory_bytes": 2**22, "max_num_batched_tokens": 56} | ({} if ON_GPU else ON_A_CPU)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False, "sym": True}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}


def saved(folder, **fields):
    """With blocks of two pages, across which the chunks of 56 tokens lie."""
    model = tiny_model(**{"training_length": 64, "head_dim": 32} | fields)
    model.save_pretrained(folder)
    return model


@contextmanager
def running(folder, **options):
    usual = {"enforce_eager": True, "dtype": "float32", "skip_tokenizer_init": True, "max_logprobs": -1}
    llm = LLM(str(folder), **SMALL | usual | {"max_model_len": 512} | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm
        cleanup_dist_env_and_memory()


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def compare(llm, model, prompts, new=4, whole=True, logits=reference.logits):
    """Returns the largest difference and the outputs. A request for the `whole` prompt's takes no cached prefix."""
    settings = SamplingParams(
        max_tokens=new,
        temperature=0,
        logprobs=-1,
        prompt_logprobs=-1 if whole else None,
        detokenize=False,
        ignore_eos=True,
    )
    outputs = llm.generate([{"prompt_token_ids": prompt.tolist()} for prompt in prompts], settings, use_tqdm=False)
    worst = 0
    for output in outputs:
        rows = [*(output.prompt_logprobs[1:] if whole else ()), *output.outputs[0].logprobs]
        actual = torch.tensor([[row[token].logprob for token in range(model.config.vocab_size)] for row in rows])
        ids = torch.tensor([*output.prompt_token_ids, *output.outputs[0].token_ids[:-1]])
        assert len(output.outputs[0].token_ids) == new
        worst = max(worst, float((actual - logits(model, ids)[-len(rows) :].log_softmax(-1)).abs().max()))
    print(f"Largest difference: {worst:.1e}")
    return worst, outputs


@torch.no_grad()
def own_logits(model, ids):
    """For what the reference cannot do: RoPE scaling, a real model, or hundreds of tokens in good time."""
    return model(ids[None]).logits[0]


def prompts_of(*lengths):
    return [random_ids(length, seed=length) for length in lengths]


@pytest.mark.parametrize(
    "fields",
    [
        {"num_key_value_heads": 4},
        {"num_sink_tokens": 3, "qk_norm": True, "attention_bias": True, "mlp_bias": True, "rope_parameters": YARN},
        {
            "num_sink_tokens": 19,
            "position_embedding_type": "rope",
            "tie_word_embeddings": True,
            "num_key_value_heads": 1,
        },
    ],
    ids=["xPos", "sinks, norms, biases and YaRN", "RoPE, with sinks on two pages"],
)
def test_all_logprobs_are_the_references(tmp_path, fields):
    model = saved(tmp_path, **fields)
    with running(tmp_path) as llm:
        logits = own_logits if "rope_parameters" in fields else reference.logits
        assert compare(llm, model, prompts_of(1, 30, 62, 127), logits=logits)[0] < 1e-4
        model.config.num_sink_tokens += 1
        assert compare(llm, model, prompts_of(70), new=1, logits=logits)[0] > 1e-2  # So the comparison can fail.


def test_a_global_layer_keeps_its_pages_beside_those_that_ours_give_up(tmp_path):
    unshifted = {"global_layers": [1], "global_key_shift": False, "global_head_dim": 32}
    model = saved(tmp_path, num_hidden_layers=3, num_sink_tokens=3, qk_norm=True, **unshifted)
    [long] = prompts_of(150)
    with running(tmp_path) as llm:
        assert compare(llm, model, [long[:130], *prompts_of(5)], new=2, logits=own_logits)[0] < 1e-4
        worst, [output] = compare(llm, model, [long], new=2, whole=False)
        assert worst < 1e-4
        assert output.num_cached_tokens == 128


def test_a_small_pool_serves_long_requests_prefix_hits_and_preemption(tmp_path):
    model, [long] = saved(tmp_path, num_sink_tokens=3), prompts_of(640)
    with running(tmp_path, num_gpu_blocks_override=12, max_model_len=1024, async_scheduling=False) as llm:
        scheduler, held, preempted = scheduler_of(llm), [], []
        pool, schedule = scheduler.kv_cache_manager.block_pool, scheduler.schedule

        def watched(*args, **kwargs):
            step = schedule(*args, **kwargs)
            held.append(pool.num_gpu_blocks - 1 - pool.get_num_free_blocks())
            preempted.extend(step.preempted_req_ids or ())
            return step

        scheduler.schedule = watched
        assert compare(llm, model, [long[:600]], logits=own_logits)[0] < 1e-4
        assert max(held) <= 1 + 4 + 4  # For the sinks, two blocks and a chunk. The request has 38 pages of tokens.

        for prompt, cached in ((long, 592), (torch.cat([long[:20], long[:50]]), 16)):
            worst, [output] = compare(llm, model, [prompt], whole=False, logits=own_logits)
            assert worst < 1e-4
            assert output.num_cached_tokens == cached

        assert not preempted
        assert compare(llm, model, prompts_of(25, 26, 27, 28), new=30, whole=False)[0] < 1e-4
        assert preempted


@pytest.mark.parametrize(
    "dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.skipif(not ON_GPU, reason="Needs CUDA."))]
)
def test_16_bits_are_as_close_to_the_reference_as_our_own_model_is(tmp_path, dtype):
    """On a GPU, this is the test of FlashAttention's call, with vLLM's compiler and CUDA graphs."""
    model, prompts = saved(tmp_path, num_sink_tokens=3).to(getattr(torch, dtype)), prompts_of(1, 30, 62, 127)
    with torch.no_grad():
        pairs = ((model(ids[None]).logits[0].double(), reference.logits(model, ids)) for ids in prompts)
        ours = max(float((own.log_softmax(-1) - exact.log_softmax(-1)).abs().max()) for own, exact in pairs)
    with running(tmp_path, dtype=dtype, enforce_eager=not ON_GPU) as llm:
        assert compare(llm, model, prompts)[0] < 2 * ours


@pytest.mark.parametrize("kind", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_processes(tmp_path, kind):
    if torch.cuda.device_count() == 1:
        pytest.skip("Needs two GPUs, or none.")
    model = saved(
        tmp_path, num_sink_tokens=3, qk_norm=True, attention_bias=True, mlp_bias=True, tie_word_embeddings=True
    )
    with running(tmp_path, **{kind: 2}) as llm:
        assert compare(llm, model, prompts_of(30, 100))[0] < 1e-4


def test_a_converted_model(tmp_path):
    convert("HuggingFaceTB/SmolLM2-135M", tmp_path, block_size=16, reread_tokens=0)
    model = XPosForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(tmp_path)(sentences(1), return_tensors="pt").input_ids[0, :34]
    with running(tmp_path, kv_cache_memory_bytes=2**25) as llm:
        assert compare(llm, model, [ids], new=3, whole=False, logits=own_logits)[0] < 1e-3


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"lookback_keys": 2}, {}, "with look-back.*--hf-overrides"),
        ({"reread_tokens": 8}, {"max_model_len": 65}, "Past 64 tokens this model rereads"),
        ({"retention_layers": [0]}, {}, "with retention"),
        ({"global_layers": [0]}, {}, r"with shifted keys \(global_key_shift\)"),
        ({"global_layers": [0], "global_key_shift": False}, {}, r"with wide heads \(global_head_dim\)"),
        ({"position_embedding_type": "alibi"}, {}, "with ALiBi"),
        ({}, {"hf_overrides": {"blockwise": False}}, "with full attention"),
        ({"training_length": 48}, {}, r"attention_block_size \(24\) must be a multiple"),
        ({}, {"block_size": 64}, r"--block-size \(64\)"),
        ({}, {"kv_cache_dtype": "fp8"}, "quantized KV cache"),
        ({}, {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative decoding"),
    ],
)
def test_what_it_cannot_run_is_refused_at_loading(tmp_path, fields, options, message):
    saved(tmp_path, **fields)
    with pytest.raises(ValueError, match=message):
        EngineArgs(str(tmp_path), skip_tokenizer_init=True, **options).create_engine_config()


def test_a_model_that_rereads_is_served_within_two_blocks(tmp_path):
    model, [prompt] = saved(tmp_path, reread_tokens=8), prompts_of(65)
    with running(tmp_path, max_model_len=None) as llm:
        assert compare(llm, model, [prompt[:60]])[0] < 1e-4
        with pytest.raises(Exception, match=r"maximum (model|context) length (of|is) 64"):
            compare(llm, model, [prompt])


def test_the_remedy_for_rereading_works_and_a_longer_limit_holds(tmp_path):
    saved(tmp_path, reread_tokens=8)
    arguments = EngineArgs(str(tmp_path), hf_overrides={"reread_tokens": 0}, max_model_len=2**20)
    assert arguments.create_model_config().max_model_len == 2**20


def test_vllm_serve_behind_the_openai_client(tokenizer, tmp_path):
    """With vLLM's defaults, the compiler among them, but for those that a CPU cannot take."""
    model = saved(tmp_path / "model", vocab_size=len(tokenizer), num_sink_tokens=3)
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "model/chat_template.jinja").write_text(CHAT_TEMPLATE)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = SMALL | {"host": "127.0.0.1", "port": port, "dtype": "float32"}
    flags = [f"--{name.replace('_', '-')}={json.dumps(x) if type(x) is dict else x}" for name, x in options.items()]
    env = {name: x for name, x in os.environ.items() if "MULTIPROCESSING" not in name} | {"HF_HUB_OFFLINE": "1"}
    server = subprocess.Popen([Path(sys.executable).with_name("vllm"), "serve", "model", *flags], cwd=tmp_path, env=env)
    http = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0, http_client=http)
    try:
        for _ in range(900):
            with suppress(openai.APIConnectionError):
                assert client.models.list().data[0].max_model_len == 131_072
                break
            assert server.poll() is None
            time.sleep(1)
        messages = [{"role": "user", "content": sentences(1, words=90)[0]}]
        options = {"max_tokens": 4, "temperature": 0, "logprobs": True}
        [choice] = client.chat.completions.create(model="model", messages=messages, **options).choices
    finally:
        server.terminate()
        server.wait(60)
    ids = tokenizer.apply_chat_template(
        messages, chat_template=CHAT_TEMPLATE, add_generation_prompt=True, return_tensors="pt"
    )
    whole = model.generate(ids.input_ids, max_new_tokens=4)[0]
    expected = reference.logits(model, whole[:-1])[-4:].log_softmax(-1).amax(-1)
    assert len(whole) > 3 * 32
    assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_gptq_checkpoint_loads_as_a_llamas_does(tmp_path):
    """Without a GPU there is no kernel to run it, so only the loading is tried, with a stand-in for the layers'."""
    model = saved(tmp_path)
    vllm_config = EngineArgs(str(tmp_path), skip_tokenizer_init=True, enforce_eager=True).create_engine_config()
    vllm_config.quant_config = gptq = get_quantization_config("gptq").from_config(GPTQ)
    asked = []

    def plain_method(layer, prefix):
        asked.append(prefix)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    gptq.get_quant_method = plain_method
    weights = model.state_dict() | {"model.layers.0.self_attn.q_proj.g_idx": torch.zeros(32, dtype=torch.int32)}
    with running(tmp_path), set_current_vllm_config(vllm_config):
        loaded = plugin.XPosForVllm(vllm_config=vllm_config)
        assert len(loaded.load_weights(weights.items())) == len(list(loaded.parameters()))
    assert "model.embed_tokens" in asked
    assert gptq.packed_modules_mapping["qkv_proj"] == ["q_proj", "k_proj", "v_proj"]


@pytest.mark.parametrize("has_usual_files", [False, True])
def test_a_mistral_keeps_its_tokenizer_beside_mistral_common(tmp_path, has_usual_files):
    """That package comes with vLLM, and has a tekken.json of its own."""
    tekken = max(Path(mistral_common.__file__).parent.glob("data/tekken*.json"))
    MistralForCausalLM(MistralConfig(**SHAPE | {"vocab_size": 2**17})).save_pretrained(source := tmp_path / "source")
    shutil.copyfile(tekken, source / "tekken.json")
    chat = [{"role": "user", "content": "Who ran?"}]
    expected = AutoTokenizer.from_pretrained(source).apply_chat_template(chat)["input_ids"]
    if has_usual_files:
        convert_tekken_tokenizer(str(tekken)).save_pretrained(source)
    convert(source, tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(chat)["input_ids"] == expected


def test_the_flags_that_our_messages_name_are_vllms():
    source = "".join(file.read_text(encoding="utf-8") for file in Path(__file__).parents[2].glob("xpos_hf/vllm/*.py"))
    named = {flag.replace("-", "_") for flag in re.findall(r"(?<![\w-])--([a-z][a-z-]+)", source)}
    assert named
    assert named <= EngineArgs.__dataclass_fields__.keys()
