"""RULER (Hsieh et al., 2024, arXiv 2404.06654) through lm-eval's `hf` backend, with rereading and on the original.

    pip install "lm-eval[hf,ruler]"
    python -m scripts.experiments.ruler --output DIR [--samples N] [TASK ...]

These tasks need no download. lm-eval would make 500 samples of each, so its generators are asked for fewer.
"""

from functools import cache, partial
from pathlib import Path
from typing import Any

import datasets
import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.tasks.ruler import cwe_utils, fwe_utils, niah_utils, prepare_niah, vt_utils
from transformers import set_seed

from xpos_hf.hub.cards import markdown_table

from .study import DEFAULT_BLOCK_SIZE, Study, parser_for, run_parts


def needles(haystack: str, key: str, value: str, **sizes: Any) -> list[dict[str, Any]]:
    kinds = {"type_haystack": haystack, "type_needle_k": key, "type_needle_v": value}
    text = prepare_niah.get_haystack(haystack)
    tokenizer = sizes.pop("tokenizer")
    return prepare_niah.generate_samples(text, tokenizer, template=niah_utils.TEMPLATE, **kinds, **sizes)


def chains(**sizes: Any) -> list[dict[str, Any]]:
    [example] = vt_utils.sys_vartrack_w_noise_random(sizes["tokenizer"], 1, 500, incremental=5)
    return vt_utils.sys_vartrack_w_noise_random(icl_example=example, incremental=_step(sizes), **sizes)


def common_words(**sizes: Any) -> list[dict[str, Any]]:
    return cwe_utils.sys_word_pair_random(incremental=_step(sizes), **sizes)


def _step(sizes: dict[str, Any]) -> int:
    """A text is grown to its length in such steps, and tokenized after each. This keeps their number in bounds."""
    return max(sizes["max_seq_length"] // 2048, 10)


GENERATORS = {
    "niah_single_1": partial(needles, "repeat", "words", "numbers"),
    "niah_multikey_2": partial(needles, "needle", "words", "numbers"),
    "niah_multikey_3": partial(needles, "needle", "uuids", "uuids"),
    "ruler_vt": chains,
    "ruler_cwe": common_words,
    "ruler_fwe": fwe_utils.sys_kwext,
}


def scores(task: str, study: Study) -> str:
    @cache
    def samples(length: int) -> dict[str, datasets.Dataset]:
        set_seed(0)
        rows = GENERATORS[task](tokenizer=study.tokenizer, num_samples=study.args.samples, max_seq_length=length)
        return {"test": datasets.Dataset.from_list(rows)}

    def score(name: str, length: int) -> float:
        options = {"tokenizer": study.tokenizer, "max_length": length + 256, "batch_size": study.args.batch_size}
        # Only a group's member keeps the rest of its task's settings.
        spec = {"group": "few_samples", "task": [{"task": task, "custom_dataset": lambda **_: samples(length)}]}
        known = TaskManager(include_path=str(Path(niah_utils.__file__).parent), include_defaults=False)
        model = HFLM(getattr(study, name), **options)
        results = lm_eval.simple_evaluate(model, tasks=[spec], task_manager=known, bootstrap_iters=0)
        [figures] = (figures for name, figures in results["results"].items() if name.endswith(task))
        return figures[f"{length},none"]

    runs = [("original", study.args.lengths[0]), *(("rereading", length) for length in study.args.lengths)]
    cells = [f"{study.once(f'{task}-{name}-{n}', partial(score, name, n)):.0%}" for name, n in runs]
    return markdown_table([f"{name.capitalize()}, {length:,}" for name, length in runs], [cells])


if __name__ == "__main__":
    parser = parser_for(__doc__, "HuggingFaceTB/SmolLM2-135M", DEFAULT_BLOCK_SIZE)
    parser.add_argument("--samples", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=10)
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096, 32_768, 131_072])
    run_parts(parser, {task: partial(scores, task) for task in GENERATORS})
