"""The prompt and the output together are the decoded sequence."""

import json
import shutil

import pytest
import torch
from helpers import spaced_tokenizer, tiny_model, write
from transformers import AutoModelForCausalLM, set_seed

from xpos_hf.data.packing.tokenized_parts import tokenize
from xpos_hf.support.terminal import print_text
from xpos_hf.text.streamer import TextStreamer

TEXT = "a cat , 猫猫 🐈 is n't on ' a ' mat .\r\n"


@pytest.mark.parametrize("kind", ["bytes", "spaced", "cleaned"])
def test_streamed_text_is_the_decoded_text(tokenizer, capsys, kind):
    tokenizer = tokenizer if kind == "bytes" else spaced_tokenizer()
    if kind == "cleaned":
        tokenizer.clean_up_tokenization_spaces = (
            tokenizer.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output
        ) = True
    noise = torch.randint(len(tokenizer), (700,), generator=torch.Generator().manual_seed(0)).tolist()
    for prompt in ("a", "a cat", "猫" * 40 + "a", "a" + "猫" * 40):
        ids, new = tokenizer(prompt).input_ids, tokenizer(TEXT * 15, add_special_tokens=False).input_ids + noise
        printer = TextStreamer(tokenizer, ids, print_text)
        for tokens in (ids, *([token] for token in new)):
            printer.put(torch.tensor([tokens]))
        early = capsys.readouterr().out
        printer.end()
        assert len(early) > len(TEXT) * 10
        assert prompt + early + capsys.readouterr().out == tokenizer.decode(ids + new, skip_special_tokens=True)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "num_return_sequences": 2},
        {"return_dict_in_generate": True, "output_scores": True},
        {"stop_strings": ["a"], "suppress_tokens": list(range(259))},
        {"token_healing": True},
        {"prompt_lookup_num_tokens": 3},
        {"cache_implementation": "static", "repetition_penalty": 2.0},
    ],
)
def test_the_command_follows_the_models_generation_config(command, tmp_path, settings):
    tokenizer = spaced_tokenizer()
    tokenizer.pad_token = "<unk>"
    tiny_model(vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"pad_token_id": 0} | settings))
    model, inputs = AutoModelForCausalLM.from_pretrained(tmp_path), tokenizer("a cat", return_tensors="pt")
    set_seed(0)
    sequences = model.generate(**inputs, max_new_tokens=30, tokenizer=tokenizer, return_dict_in_generate=False)
    code, output, _ = command("generate", tmp_path, "--prompt", "a cat", "--max-new-tokens", 30, "--seed", 0)
    assert (code, "a cat" + output) == (0, tokenizer.decode(sequences[0], skip_special_tokens=True) + "\n")


def test_token_healing_without_bos_is_refused(command, trained, tmp_path):
    folder = write(shutil.copytree(trained, tmp_path / "m"), {"generation_config.json": '{"token_healing": true}'})
    code, _, errors = command("generate", folder, "--prompt", "a")
    assert (code, errors.count("\n"), "token_healing" in errors) == (1, 1, True)


def test_a_prompt_that_starts_with_bos_gets_no_second():
    for prompt in ("<s>a cat", "a cat"):
        [(tokens, _)] = tokenize([prompt], spaced_tokenizer(), special=True)
        assert (tokens[0], tokens.count(1)) == (1, 1)


def test_control_codes_are_spelled_out_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    print_text("\x1b[2J\n")
    assert capsys.readouterr().out == "\\x1b[2J\n"
