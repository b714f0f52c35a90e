"""Each flag that a message or a help text names exists in the program that it is meant for."""

import ast
import re
from pathlib import Path

import typer
from torch.distributed.run import get_args_parser

from xpos_hf import cli


def flags_in(source):
    texts = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
    return {flag for text in texts if isinstance(text, str) for flag in re.findall(r"(?<![\w-])--[a-z][a-z-]+", text)}


def test_every_flag_that_is_named_exists():
    """That `hf repos settings --public` works is tested with pushing, and vLLM's flags are tested with its plugin."""
    program = typer.main.get_command(cli.app)
    options = [option for command in (program, *program.commands.values()) for option in command.params]
    known = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    known |= {"--help"} | {"--nproc-per-node"} & get_args_parser()._option_string_actions.keys()
    files = (file for file in Path(cli.__file__).parents[1].rglob("*.py") if file.parent.name != "vllm")
    named = set().union(*(flags_in(file.read_text(encoding="utf-8")) for file in files))
    assert len(named) > 25
    assert named - known == set()
