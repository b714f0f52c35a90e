"""The process that compiles graphs. It is one of its own, so that the compiler's memory and its failures stay out of
the user's, and so that it can give way to the user's work."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .graphs import SLOTS_IN_A_RUN, Graph, Shape, StepInputs, cached_columns
from .library import load_graph


def compile_graph(shape: Shape, size: int, file: Path) -> None:
    """For `size` tokens. The result must equal that of the same graph uncompiled, or there is no file."""
    graph = Graph(shape)
    inputs = _random_inputs(shape, size, rows=3, slots=1000)
    dynamic: list[Any] = [None] * len(inputs)
    if not shape.is_head:
        columns = {1: SLOTS_IN_A_RUN * torch.export.Dim("runs") + size}
        cached = {0: torch.export.Dim("rows"), 2: torch.export.Dim("slots")}
        dynamic[-4:] = columns, columns, cached, cached
    program = torch.export.export(graph, tuple(inputs), dynamic_shapes=(dynamic[0], tuple(dynamic[1:])))
    options = {
        "cpp.threads": torch.get_num_threads(),
        "cpp.enable_floating_point_contract_flag": "fast",  # A multiplication and an addition in one instruction.
        "cpp.max_horizontal_fusion_size": 12 if size <= 4 else 8,  # More sums in a loop would not fit the registers.
        "realize_reads_threshold": 1,  # Otherwise a norm is computed again for each row of the weights.
        "assert_indirect_indexing": False,  # The indices are our own, and the checks would be in the innermost loops.
    }
    scratch = Path(tempfile.gettempdir(), file.name)
    torch._inductor.aoti_compile_and_package(program, package_path=str(scratch), inductor_configs=options)  # noqa: SLF001
    compiled = load_graph(scratch)
    for rows, slots in (1, 1), (2, 3 * SLOTS_IN_A_RUN), (1, 5000):
        inputs = _random_inputs(shape, size, rows, slots)
        torch.testing.assert_close(compiled(inputs), list(graph(*inputs)), rtol=1e-4, atol=1e-4)
        if shape.is_head:
            break
    scratch.replace(file)


def _random_inputs(shape: Shape, size: int, rows: int, slots: int) -> list[Tensor]:
    module = shape.module()
    settings = dict(shape.settings)
    inputs = [torch.randn(1, size, settings["hidden_size"])]
    for weight, dtype in zip(module.parameters(), shape.dtypes, strict=True):
        inputs.append(torch.empty(weight.shape, dtype=getattr(torch, dtype)).normal_(std=weight.shape[-1] ** -0.5))
    if shape.is_head:
        return inputs
    head_dim = settings["global_head_dim" if shape.is_global else "head_dim"]
    heads = settings["num_key_value_heads"] * settings["head_dim"] // head_dim
    columns = cached_columns(slots) + size
    visible = torch.rand(size, columns) < 0.9
    visible[:, slots:-size] = False
    visible[:, -size] = True
    inputs += StepInputs(
        query_factors=torch.randn(2, 1 if shape.is_global else 2, 1, size, head_dim),
        key_factors=torch.randn(2, 1, 1, size, head_dim),
        row=torch.randint(rows, (size,)),
        first=torch.zeros(size, dtype=torch.long),
        slots=torch.tensor([slots]),
        visible=visible,
        choice=torch.randint(-1, columns, visible.shape) if shape.is_global else torch.randint(2, visible.shape),
    )
    return inputs + [torch.randn(rows, heads, slots + 7 * (slots > 1), head_dim) for _ in range(2)]


@torch.no_grad()
def main(jobs: list[Any], threads: int, log: str) -> None:
    """The lock on the `log` is held, so no other compiler has the same scratch folder."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    scratch = Path(log).with_suffix(".scratch")
    shutil.rmtree(scratch, ignore_errors=True)  # That of a compiler that was killed.
    scratch.mkdir()
    tempfile.tempdir = os.environ["TMPDIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch)
    try:
        for (is_head, settings, dtypes), size, file in jobs:
            if not Path(file).exists():
                compile_graph(Shape(is_head, tuple(map(tuple, settings)), tuple(dtypes)), size, Path(file))
    except Exception:
        Path(log).with_suffix(".failed").touch()
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
