"""The entry point of `xpos-hf`.

It runs `xpos_hf/cli/commands.py` without importing the package, which takes seconds, so that `--help` answers at once.
"""

from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any


def main() -> None:
    package: Any = find_spec("xpos_hf")
    spec: Any = spec_from_file_location("xpos_hf_commands", Path(package.origin).parent / "cli" / "commands.py")
    spec.loader.exec_module(commands := module_from_spec(spec))
    commands.main()
