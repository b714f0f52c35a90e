"""Printing packed sequences as text, so that a user can see which tokens the model is trained on."""

from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import Any

from rich.text import Text

from ...data import collate_rows
from ...data.mixture.stream import Stream
from ...data.packing.rows import IGNORED
from ...support.terminal import console, printable
from .plan import RunPlan


def first_rows(plan: RunPlan, dataset: Any) -> dict[str, Any]:
    """Return the first training sequence of each source, by source name. All processes must call this together."""
    sources = plan.mixture.sources
    if isinstance(dataset, Stream):
        rows = dataset.first_rows()
    elif plan.mixture.streaming:
        return {"the stream": next(iter(dataset))}
    else:
        rows = [dataset[start] for start in accumulate([0, *(source.size for source in sources[:-1])])]
    return {source.name: row for source, row in zip(sources, rows, strict=True)}


def print_rows(rows: dict[str, Any], plan: RunPlan, tokenizer: Any) -> None:
    batches = {f"A row of {name}": collate_rows([row]) for name, row in rows.items()}
    if (exercises := plan.exercises) is not None:
        first = next(iter(batches.values()))
        always = replace(exercises, share=1)
        batches |= {"A copying drill": always.put_into(first, 0)} if exercises.drill_steps else {}
        batches["A copying exercise"] = always.put_into(first, exercises.drill_steps)
    for name, batch in batches.items():
        title = f"{name}. What is learnt is in ⟦brackets⟧, and no example sees across a ┄┄┄."
        console.print(printable(f"\n{title}"), style="bold")
        console.print(marked_row(batch, tokenizer), soft_wrap=True)
    console.print()


def marked_row(batch: dict[str, Any], tokenizer: Any) -> Text:
    """Decode the batch's first sequence, with brackets around the tokens that have labels. Padding is omitted."""
    ids, positions, labels = (batch[name][0].tolist() for name in ("input_ids", "position_ids", "labels"))
    examples = []
    for start, stop in pairwise([*(at for at, position in enumerate(positions) if position == 0), len(ids)]):
        if any(label != IGNORED for label in labels[start:stop]):
            examples.append(text := Text())
            shown = ""
            for is_learnt, run in groupby(range(start, stop), lambda at: labels[at] != IGNORED):
                # Decoded on its own, a span might lose its first space, or part of a character.
                whole = tokenizer.decode(ids[start : max(run) + 1], clean_up_tokenization_spaces=False)
                words = printable(whole[len(shown) :])
                shown = whole
                text.append(f"⟦{words}⟧" if is_learnt else words, "green" if is_learnt else None)
    return Text("\n┄┄┄\n").join(examples)
