import copy
import json
import re
import sys

import pytest
import torch
from helpers import PEAK_MIB, SHAPE, assert_close, enlarge, error, python, random_ids
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, pipeline
from transformers.cli.serving.utils import get_response_template

from xpos_hf.convert import convert
from xpos_hf.errors import InputError

ORIGINAL = {"original_max_position_embeddings": 16}
SCALINGS = {
    "default": {},
    "linear": {"factor": 2.0},
    "llama3": {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "yarn": {"factor": 4.0, **ORIGINAL},
}


def source(folder, family="llama", dtype=torch.float32, shard="1GB", **fields):
    config = AutoConfig.for_model(family, **SHAPE | {"max_position_embeddings": 64, "pad_token_id": None} | fields)
    model = enlarge(AutoModelForCausalLM.from_config(config, dtype=dtype))
    model.save_pretrained(folder, max_shard_size=shard)
    return model


def assert_same_logits(model, tmp_path):
    convert(tmp_path / "source", tmp_path / "out", decay=False, block_size=4)
    ours, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", blockwise=False, output_loading_info=True)
    assert not any(report.values())
    assert_close(ours(random_ids(2, 30)).logits, model(random_ids(2, 30)).logits)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_rope_with_full_attention_gives_the_sources_logits(tmp_path, family, scaling):
    rope = {"rope_type": scaling, "rope_theta": 500.0, **SCALINGS[scaling]}
    assert_same_logits(source(tmp_path / "source", family, rope_parameters=rope, head_dim=8), tmp_path)


@pytest.mark.parametrize(
    "fields",
    [
        {"attention_bias": True, "mlp_bias": True, "head_dim": 12},
        {"family": "phi3", "shard": "10KB"},
        {"family": "qwen3", "attention_bias": True, "head_dim": 12},
        {"family": "qwen2", "tie_word_embeddings": True, "shard": "10KB"},
        {"rope_parameters": {"rope_type": "yarn", "factor": None, **ORIGINAL}, "head_dim": 8},
    ],
)
def test_biases_ties_shards_and_an_implied_factor(tmp_path, fields):
    assert_same_logits(source(tmp_path / "source", **fields), tmp_path)


@pytest.mark.parametrize(
    ("fields", "block"),
    [
        ({}, 32),
        ({"max_position_embeddings": 131_072}, 65_536),
        ({"family": "mistral", "sliding_window": 20}, 10),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}}, 128),
        ({"rope_parameters": {"rope_type": "linear", "factor": 4.0}}, 128),
        ({"rope_parameters": {"rope_type": "linear", "factor": 4.0, "original_max_position_embeddings": 16}}, 32),
        (
            {"rope_parameters": {"rope_type": "llama3", **SCALINGS["llama3"], "original_max_position_embeddings": 32}},
            32,
        ),
        (
            {"rope_parameters": {"rope_type": "llama3", **SCALINGS["llama3"], "original_max_position_embeddings": 64}},
            128,
        ),
    ],
)
def test_defaults(tmp_path, fields, block):
    source(tmp_path / "source", **fields)
    config = convert(tmp_path / "source", tmp_path / "out")
    assert (config.attention_block_size, config.xpos_scale_base, config.training_length) == (block, block, 2 * block)
    assert (config.position_embedding_type, config.num_sink_tokens) == ("rope", 4)
    assert (config.lookback_keys, config.reread_tokens) == (0, min(block // 2, 512))


def test_a_linearly_scaled_source_keeps_its_whole_context_and_the_assumption_is_said(tmp_path, caplog):
    original = source(tmp_path / "source", rope_parameters={"rope_type": "linear", "factor": 4.0})
    convert(tmp_path / "source", tmp_path / "out")
    ids = random_ids(1, 256)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids).logits, original(ids).logits)
    assert "its context is 256 tokens. If its card says 64, pass --block-size 32." in caplog.text


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "phi3"])
@pytest.mark.filterwarnings("error:XPosConfig")
def test_by_default_the_first_two_blocks_have_the_sources_logits(tmp_path, family):
    original, ids = source(tmp_path / "source", family), random_ids(2, 70)
    convert(tmp_path / "source", tmp_path / "out")
    ours, theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids).logits, original(ids).logits
    assert_close(ours[:, :64], theirs[:, :64])
    assert error(ours[:, 64:], theirs[:, 64:]) > 1e-2


@pytest.mark.parametrize(
    ("options", "fields", "said"),
    [
        ([], ("rope", 32, 0), "is the original on the first 64,.*rereads up to 16.*--block-size 8.*only 16 of the 64"),
        (["--block-size", 16, "--reread", 0], ("rope", 16, 0), "over 64.*first 32,.*--reread 8.*size 32.*all 64"),
        (["--decay"], ("xpos", 32, 0), "until you tune it"),
        (["--scale-base", 50], ("xpos", 50, 0), "until you tune it"),
        (["--no-decay", "--scale-base", 50], ("rope", 50, 0), "is the original on"),
        (["--lookback", 5], ("rope", 32, 5), "fetches its 5 best keys.*\n.*--lookback 0"),
        (["--reread", 9], ("rope", 32, 0), "rereads up to 9 tokens"),
    ],
)
def test_the_command_says_what_the_model_will_remember(command, tmp_path, options, fields, said):
    source(tmp_path / "source")
    code, _, errors = command("convert", tmp_path / "source", "-o", tmp_path / "out", *options)
    config = AutoConfig.from_pretrained(tmp_path / "out")
    assert (code, config.position_embedding_type, config.xpos_scale_base, config.lookback_keys) == (0, *fields)
    assert re.search(f"(?s)Writing weights file 1 of 1.*Saved the model.*{said}", errors)
    assert config.reread_tokens == (options[-1] if "--reread" in options else 16 * (not config.lookback_keys))
    advice = "lookback_keys=0" if config.lookback_keys else f"reread_tokens={0 if config.reread_tokens else 8}`"
    assert advice in (tmp_path / "out/README.md").read_text()


def test_the_first_llamas_spelling(tmp_path):
    model, file = source(tmp_path / "source"), tmp_path / "source/config.json"
    old = {"architectures": ["LLaMAForCausalLM"], "pad_token_id": -1, "max_sequence_length": 64}
    file.write_text(json.dumps(json.loads(file.read_text()) | old))
    (tmp_path / "source/generation_config.json").unlink()
    assert_same_logits(model, tmp_path)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "phi3"])
def test_what_transformers_looks_up_by_model_type_carries_over(tmp_path, tokenizer, family):
    source(tmp_path / "source", family, vocab_size=320)
    tokenizer.save_pretrained(tmp_path / "source")
    convert(tmp_path / "source", tmp_path / "out")
    folders, text = (tmp_path / "source", tmp_path / "out"), "The café's 1234 cats\n\n  sat"
    theirs, ours = ((AutoTokenizer.from_pretrained(x), AutoConfig.from_pretrained(x)) for x in folders)
    for _, config in (theirs, ours):
        config.config = config  # Transformers 5.24 asks for a model.
    assert ours[0](text).input_ids == theirs[0](text).input_ids
    assert get_response_template(*ours) == get_response_template(*theirs)
    assert (get_response_template(*ours) is not None) == family.startswith("qwen")


def test_the_dtype_tokenizer_settings_and_licence_are_kept(tmp_path, tokenizer):
    source(tmp_path / "base", dtype=torch.bfloat16, vocab_size=300)
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.model_max_length = 64
    tokenizer.save_pretrained(tmp_path / "base")
    (tmp_path / "base/chat_template.jinja").write_text("{{ messages[0].content }}!")
    (tmp_path / "base/generation_config.json").write_text('{"do_sample": true, "top_k": 7, "max_length": 64}')
    (tmp_path / "base/README.md").write_text("---\nlicense: other\nlicense_name: mine\n---\n")
    (tmp_path / "base/LICENSE").write_text("Terms")
    convert(tmp_path / "base", tmp_path / "out")

    model, card = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), ModelCard.load(tmp_path / "out/README.md")
    assert (model.dtype, model.generation_config.top_k) == (torch.bfloat16, 7)
    assert model.generate(random_ids(1, 500)).shape == (1, 520)
    messages = [{"role": "user", "content": "the cat"}]
    converted = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert converted.apply_chat_template(messages, tokenize=False) == "the cat!"
    for text in ("a", "a cat " * 100):
        assert converted(text, padding="max_length", truncation=True).input_ids == tokenizer(text).input_ids
    assert (card.data.license, card.data.license_name) == ("other", "mine")
    assert "This is a local model with other attention" in card.text
    assert (tmp_path / "out/LICENSE").read_text() == "Terms"


@pytest.mark.parametrize(
    ("config", "weights", "message"),
    [
        ({"model_type": "gemma"}, {}, "gemma model"),
        ({"architectures": ["LlamaForSequenceClassification"]}, {}, "LlamaForSequenceClassification"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "not supported: its dynamic RoPE"),
        ({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.75}}, {}, "not supported.*only 75%"),
        ({"quantization_config": {"quant_method": "gptq"}}, {}, "quantized"),
        ({}, {"model.norm.weight": None}, "lacks 1 weight"),
        ({}, {"extra.weight": torch.ones(1)}, "extra.weight"),
    ],
)
def test_a_refusal_leaves_nothing_behind(tmp_path, config, weights, message):
    folder = tmp_path / "source"
    source(folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    weights = load_file(folder / "model.safetensors") | weights
    save_file({name: w.clone() for name, w in weights.items() if w is not None}, folder / "model.safetensors")
    with pytest.raises(InputError, match=message):
        convert(folder, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [folder]


MEASURE = """
from xpos_hf.convert import convert
convert("small", "warm-up")
before = peak_mib()
convert("large", "out")
print(peak_mib() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_memory_stays_under_one_and_a_half_checkpoints(tmp_path):
    source(tmp_path / "small")
    source(tmp_path / "large", vocab_size=600_000)
    size = (tmp_path / "large/model.safetensors").stat().st_size / 2**20
    assert float(python("-c", PEAK_MIB + MEASURE, cwd=tmp_path).stdout) < 1.5 * size


@pytest.mark.slow
def test_only_what_is_needed_is_downloaded_and_a_failed_listing_is_named(hub, tmp_path):
    source(tmp_path / "source", shard="20KB")
    files = {file.name: file.read_bytes() for file in (tmp_path / "source").iterdir()} | {"LICENSE": b"Terms"}
    hub.repos["user/model"] = [files | dict.fromkeys(("pytorch_model.bin", "onnx/config.json"), b"unused")]

    def converted(output, **env):
        words = ["-m", "xpos_hf", "convert", "user/model", "--output", output]
        return python(*words, cwd=tmp_path, env=hub.env | env, check=False).stderr

    hub.refuses_listings = True
    assert "Error: Cannot download user/model: " in converted("refused")
    hub.refuses_listings = False
    converted("online")
    assert {request.split("/", 5)[5] for request in hub.requests if re.match("GET .*/resolve/", request)} == set(files)
    assert "Using only the cached files" in converted("offline", HF_HUB_OFFLINE="1")
    for name in files.keys() - {"config.json"}:
        assert (tmp_path / "offline" / name).read_bytes() == (tmp_path / "online" / name).read_bytes()


@pytest.mark.download
def test_a_converted_chat_model_answers_from_beyond_its_blocks(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    convert(name, tmp_path, block_size=64)
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.base_model, card.data.license) == (name, "apache-2.0")
    small_talk = [{"role": "user", "content": "Hello!"}, {"role": "assistant", "content": "Hello! How can I help?"}]
    messages = [*small_talk * 15, {"role": "user", "content": "What is the capital of France?"}]
    [reply] = pipeline("text-generation", str(tmp_path), dtype=torch.float32)(
        messages, max_new_tokens=12, do_sample=False
    )
    assert "Paris" in reply["generated_text"][-1]["content"]


@pytest.mark.download
def test_lookback_answers_from_a_system_prompt_that_the_blocks_have_dropped(tmp_path):
    convert("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path, block_size=64, reread_tokens=0)
    capitals = {"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Japan": "Tokyo", "Peru": "Lima"}
    capitals |= {"Egypt": "Cairo", "Norway": "Oslo", "Kenya": "Nairobi"}
    messages = [{"role": "system", "content": "You are a helpful assistant. The user's dog is called Biscuit."}]
    for country, city in capitals.items():  # After many turns that are all alike, even the original only echoes.
        messages.append({"role": "user", "content": f"What is the capital of {country}?"})
        messages.append({"role": "assistant", "content": f"The capital of {country} is {city}."})
    messages.append({"role": "user", "content": "What is my dog called?"})
    generator = pipeline("text-generation", str(tmp_path), dtype=torch.float32)
    for count in (0, 4):
        generator.model.config.lookback_keys = count
        [reply] = generator(messages, max_new_tokens=16, do_sample=False)
        assert ("Biscuit" in reply["generated_text"][-1]["content"]) == bool(count)


def test_default_blocks_are_whole_pages_of_vllm(tmp_path):
    source(tmp_path / "source", "phi3", sliding_window=2047, max_position_embeddings=4096)
    assert convert(tmp_path / "source", tmp_path / "out").attention_block_size == 1008


def test_the_weights_are_those_that_from_pretrained_loads(tmp_path):
    folder = tmp_path / "source"
    model = source(folder)
    (folder / "model.safetensors").rename(folder / "meant.safetensors")
    save_file(
        {name: 2 * x for name, x in load_file(folder / "meant.safetensors").items()}, folder / "model.safetensors"
    )
    config = json.loads((folder / "config.json").read_text()) | {"transformers_weights": "meant.safetensors"}
    (folder / "config.json").write_text(json.dumps(config))
    assert_same_logits(model, tmp_path)

    for name in ("adapter_config.json", "chat_template.jinja"):
        (tmp_path / "out" / name).write_text("{}")
    convert(folder, tmp_path / "out", overwrite=True)
    assert [file.name for file in (tmp_path / "out").glob("adapter*")] == ["adapter_config.kept.json"]

    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match=r"holds an adapter.*merge_and_unload"):
        convert(folder, tmp_path / "other")
