"""Speed and memory beside stock Transformers models of the same shape, all taking turns in one run.

    python -m scripts.benchmarks [SECTION ...] [--gpu | --tiny] [--plot FILE] [--llama-bench PROGRAM]

Weights are random, except in the sections `route_*`. Run it on an idle machine.
"""

import argparse
from pathlib import Path

import torch

from xpos_hf.support.terminal import console, print_table

from ..measuring import describe_machine
from . import chat, data, defaults, real, routes, serving, small, training
from .racing import Bench

SECTIONS = {
    section.__name__: section
    for section in (
        *(routes.route_decoding, routes.route_replies, routes.route_prefill, routes.route_users),
        *(defaults.real_decoding, defaults.real_first_token),
        *(real.real_prompts, real.real_long_prompt, real.wide_blocks),
        *(small.million, small.prompts, small.first_tokens, small.decoding, small.steady, small.global_layers),
        *(chat.conversation, chat.remembering, chat.users, serving.serving),
        *(small.training, training.head, training.optimizers, small.length, small.retention),
        *(data.preparing, data.resuming),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--gpu", action="store_true", help="the shape of the `small` recipe, in bf16, on CUDA")
    parser.add_argument("--tiny", action="store_true", help="only check that the script runs; the figures mean nothing")
    parser.add_argument("--plot", type=Path, help="draw the time to the first token, in the section `prompts`")
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's program, for `route_*`; needs gguf")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for `route_*`: a Llama, or demo for DEMO_MODEL"
    )
    parser.add_argument("--attention", help="our attn_implementation, such as sdpa with --gpu")
    parser.add_argument("--data", help="text for `preparing` and `resuming`; by default Python's own source")
    args = parser.parse_args()
    if unknown := set(args.sections) - SECTIONS.keys():
        parser.error(f"no such section: {', '.join(unknown)}")
    if args.gpu and not torch.cuda.is_available():
        parser.error("--gpu needs a CUDA device")

    fields = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size"
    shape = dict(zip(fields, (12, 768, 2048, 12, 50_304) if args.gpu else (4, 256, 1024, 4, 4096), strict=True))
    shape |= {"num_key_value_heads": shape["num_attention_heads"], "tie_word_embeddings": args.gpu}
    bench = Bench(shape, 1024 if args.gpu else 512, torch.device("cuda" if args.gpu else "cpu"), args.plot)
    if args.tiny:
        bench = Bench(shape | dict(zip(fields, (1, 16, 16, 4, 32), strict=True)), 8, bench.device, args.plot, 256)
    bench.llama_bench = args.llama_bench
    bench.attention = args.attention
    bench.data = args.data
    bench.checkpoint = "demo" if args.tiny else args.model
    print(describe_machine(bench.device))
    for name in args.sections or SECTIONS:
        rows = []
        for row in SECTIONS[name](bench):  # A section can take a long time.
            console.print(" | ".join(row), style="dim")
            rows.append(row)
        print_table(str(SECTIONS[name].__doc__), ["", "Measured", "Against", "Ratio"], rows)


if __name__ == "__main__":
    main()
