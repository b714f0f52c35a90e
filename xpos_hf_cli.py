"""Starts `xpos_hf/cli/commands.py` by itself, since importing the package takes seconds, and `--help` should not."""

from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any


def main() -> None:
    package: Any = find_spec("xpos_hf")
    spec: Any = spec_from_file_location("xpos_hf_commands", Path(package.origin).parent / "cli" / "commands.py")
    spec.loader.exec_module(commands := module_from_spec(spec))
    commands.main()
