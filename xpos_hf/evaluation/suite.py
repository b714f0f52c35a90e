"""`evaluate`: runs the chosen measures on several models and attention masks, and saves a report in one folder."""

import json
import logging
import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

from ..cpu.mixed import arithmetic_dtype
from ..data.parts import Documents, holds_chats
from ..data.provenance import trained_on, unseen_part
from ..data.readers.corpus import Splits
from ..errors import InputError
from ..hub.privacy import short_name
from ..support.folders import locked, require_unused
from ..support.loading import (
    StrPath,
    load_config,
    load_for_inference,
    load_tokenizer,
    longest_input,
    parse_device,
    parse_dtype,
    reach,
)
from ..support.manifest import staged
from . import report
from .differences import add_differences
from .perplexity import Sample, document_perplexity, leading_tokens, perplexity_by_length
from .recall import recall_by_distance, tokens_needed
from .replies import leading_chats, reply_perplexity
from .resolution import measure_resolution
from .retrieval import SHORTEST, check_sample, retrieval_by_length
from .variants import variants_of

logger = logging.getLogger(__name__)

MEASURES = ("perplexity", "resolution", "recall", "documents", "retrieval")

# A converted model's training length can be 131,072, and few documents are four times as long.
_LONGEST_BASE = 2048

_RECORDED_FIELDS = (
    *("training_length", "blockwise", "attention_block_size", "position_embedding_type", "head_dim", "xpos_gamma"),
    *("xpos_scale_base", "num_sink_tokens", "retention_layers", "rope_parameters", "lookback_keys", "reread_tokens"),
    *("global_layers", "global_head_dim", "global_key_shift"),
)


@dataclass(frozen=True)
class _Measuring:
    lengths: Sequence[int]
    distances: Sequence[int] | None
    measures: Sequence[str]
    max_documents: int | None
    progress: bool
    separately: bool = False


def evaluate(
    models: StrPath | Sequence[StrPath],
    source: StrPath,
    output: StrPath,
    *,
    lengths: Sequence[int] | None = None,
    distances: Sequence[int] | None = None,
    masks: Sequence[str | int] | None = None,
    lookback: int | Sequence[int] | None = None,
    reread: int | Sequence[int] | None = None,
    measures: Sequence[str] = MEASURES[:3],
    targets: int | None = None,
    max_documents: int | None = 32,
    update_card: bool = False,
    progress: bool = True,
    device: str | None = None,
    dtype: str | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """Evaluate one or more saved models on long texts, and write `results.json` and plots to a folder.

    This is the function behind `xpos-hf eval`. An xPos model is evaluated once for each mask and each value of
    `lookback` or `reread` that you give, and every such variant gets its own entry in the results.

    Args:
        models: The folder or Hub name of a causal language model, or a list of them. They need not be xPos models.
        source: The text to evaluate on: a file, a folder, a glob or a Hub dataset, as for `load_documents`. If it holds
            chats, only the perplexity of their replies is measured.
        output: The folder to write to. It must be new or empty.
        lengths: The sequence lengths to measure at, in tokens. By default from a quarter of the first model's training
            length to four times it, and at most 8,192.
        distances: The distances to measure recall at, in tokens. By default the powers of two that fit the sample.
        masks: The attention masks to evaluate xPos models with. Each is "blockwise", "full" or a block size in tokens.
            By default the model's own.
        lookback: One or several values of `XPosConfig.lookback_keys`, for xPos models under a blockwise mask. By
            default the model's own.
        reread: One or several values of `XPosConfig.reread_tokens`, for xPos models. It affects only the retrieval
            measure. By default the model's own. If any model rereads, every model is asked each question separately.
        measures: Any of "perplexity" (`perplexity_by_length`), "resolution" (`resolution_by_length`), "recall"
            (`recall_by_distance`), "retrieval" (`retrieval_by_length`) and "documents" (`document_perplexity`).
        targets: The number of tokens to score at the start of each document. Shorter documents are skipped. By default
            the longest length, or more if the distances need it.
        max_documents: The maximum number of documents to score, or `None` for all.
        update_card: Also add the tables and plots to each model's card. Every model must then be a local folder.
        progress: Whether to show progress bars.
        device: The device to run on. By default a GPU, if there is one.
        dtype: The dtype to run in. By default the checkpoint's on a GPU, and float32 on a CPU.
        **reading: Options of `load_documents`, such as `text_column` or `split`. By default the "validation" or "test"
            split is read, if the source has one. If one of the models was trained on the source by `train`, only the
            part that its run held out is read.

    Returns:
        The contents of `results.json`: a dictionary with the `settings`, the package `versions`, and under `models` an
        entry for each model and variant. An entry maps each measure's name to its results, whose keys are the lengths
        or distances as strings.

    Example:
        >>> import xpos_hf
        >>> from xpos_hf.evaluation import evaluate
        >>> results = evaluate(
        ...     xpos_hf.DEMO_MODEL, "my-texts", "report", lengths=[64, 256], measures=["perplexity"], progress=False
        ... )
        >>> list(results["models"][0]["perplexity"])
        ['64', '256']
    """
    names = [str(name) for name in ([models] if isinstance(models, str | os.PathLike) else models)]
    require_unused(Path(output))
    placement: dict[str, Any] = {"device": parse_device(device), "dtype": parse_dtype(dtype)}
    configs = [load_config(name) for name in names]
    if lengths is None:
        base = min(getattr(configs[0], "attention_span", 1024), _LONGEST_BASE)
        lengths = [min(max(2, base * quarters // 4), targets or 2**62) for quarters in (1, 2, 4, 8, 16)]
    plan = _Measuring(sorted(set(lengths)), distances, measures, max_documents, progress)
    _check(plan, names, update_card)
    variants = [variants_of(name, config, masks, lookback, reread) for name, config in zip(names, configs, strict=True)]
    plan = replace(plan, separately=any(overrides.get("reread_tokens") for own in variants for _, overrides in own))
    if reread and plan.separately and "retrieval" not in measures:
        logger.warning("Rereading affects only the retrieval measure, which was not chosen. Add it to --measures.")
    split = reading.pop("split", None)
    corpus, reading["split"] = _text_to_score(names, Splits(source, **reading), split)

    tokenizers = [load_tokenizer(name) for name in names]
    samples: list[Any]
    if are_chats := holds_chats(corpus):
        plan = _for_chats(plan)
        targets = None
        samples = [leading_chats(corpus, tokenizer, max_documents) for tokenizer in tokenizers]
    else:
        targets = _enough_targets(plan, configs, targets)
        samples = [leading_tokens(corpus, tokenizer, targets, max_documents=max_documents) for tokenizer in tokenizers]
        for sample in samples if "retrieval" in measures else ():
            check_sample(sample, plan.lengths[-1:])
    settings = {"data": short_name(str(source)), **reading, **asdict(plan), "targets": targets}
    del settings["progress"]
    versions = {package: version(package) for package in ("xpos-hf", "torch", "transformers")}
    results: dict[str, Any] = {"format": 1, "settings": settings, "versions": versions, "models": []}

    with locked(Path(output)), staged(Path(output)) as folder:
        require_unused(Path(output))
        for name, label, tokenizer, sample, its_variants in zip(
            names, _labels(names), tokenizers, samples, variants, strict=True
        ):
            used, read = [sample[1]] * 2 if are_chats else (len(sample.tokens), sample.documents_read)
            if not are_chats:
                logger.info("%s: %d of %d documents read are long enough.", label, used, read)
            is_paired = _is_same(sample, samples[0]) and tokenizer.get_vocab() == tokenizers[0].get_vocab()
            if not is_paired:
                logger.info("%s is scored on other tokens than the first model, so compare their bits per byte.", label)
            for suffix, overrides in its_variants:
                model = load_for_inference(name, **placement, **overrides)
                results["models"].append(
                    entry := {"label": label + suffix, "model": name} | _describe(model, used, read)
                )
                if are_chats:
                    entry["replies"] = {"replies": asdict(reply_perplexity(model, tokenizer, sample[0], progress))}
                else:
                    entry |= _measure(model, tokenizer, sample, plan)
                if "documents" in plan.measures:
                    entry["documents"] = _whole_documents(model, tokenizer, corpus, plan)
                if is_paired and entry is not results["models"][0]:
                    add_differences(entry, results["models"][0])

        (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
        report.draw_plots(results, folder)
    for name, label in zip(names, _labels(names), strict=True) if update_card else ():
        own = [entry for entry in results["models"] if entry["model"] == name]
        own = [entry | {"label": "model" + entry["label"].removeprefix(label)} for entry in own]
        report.add_to_card(results | {"models": own}, Path(name))
    return results


def _text_to_score(models: list[str], splits: Splits, split: str | None) -> tuple[Documents, str | None]:
    """Return the documents to score and their split's name. Held-out text is preferred unless `split` is given."""
    if split is not None:
        return splits.open(split), split
    split = next((name for name in ("validation", "test") if name in splits.names), None)
    corpus = splits.open(split)
    runs = [trained_on(model, splits) for model in models]
    unseen = unseen_part(corpus, splits, [source for run in runs for source in run or ()])
    if unseen is not corpus:
        logger.info("A model was trained on this text, so only the part that its run held out is scored.")
        return unseen, "validation"
    if split is None and None in runs:
        logger.warning("%s has no validation or test split, so the scores may be on training text.", corpus.name)
    return corpus, split


def _check(plan: _Measuring, names: list[str], update_card: bool) -> None:
    if not plan.lengths or plan.lengths[0] < 1:
        raise InputError("Lengths must be at least 1.")
    if plan.max_documents is not None and plan.max_documents < 1:
        raise InputError("The number of documents must be at least 1.")
    if not plan.measures or not set(plan.measures) <= set(MEASURES):
        raise InputError(f"Measures must be among {', '.join(MEASURES)}; got {', '.join(plan.measures) or 'none'}.")
    if update_card and not all(Path(name).is_dir() for name in names):
        raise InputError("--update-card needs every model to be a local folder, not a Hub name.")


def _for_chats(plan: _Measuring) -> _Measuring:
    others = ", ".join(name for name in plan.measures if name not in ("perplexity", "documents"))
    if not {"perplexity", "documents"} & set(plan.measures):
        raise InputError(f"These rows are chats, which have only a perplexity. Plain text is needed for {others}.")
    logger.info("These rows are chats, so only their replies are scored, each after its whole prompt.")
    return replace(plan, lengths=[], distances=None, measures=["replies"])


def _enough_targets(plan: _Measuring, configs: list[Any], targets: int | None) -> int:
    """Return the number of tokens to score in each document: `targets`, or else as many as the measures need."""
    measures = set(plan.measures)
    distances = plan.distances
    by_length = {"perplexity", "resolution", "retrieval"} & measures or ("recall" in measures and not distances)
    needed = [max(plan.lengths) if by_length else 1]
    if distances and "recall" in measures:
        needed += [tokens_needed(config, max(distances)) - 1 for config in configs]
    if targets and targets < max(needed):
        raise InputError(
            f"These lengths and distances need at least {max(needed)} targets (tokens scored in each document); got "
            f"{targets}. Raise --targets, or leave it out."
        )
    return targets or max(needed)


def _is_same(sample: Any, other: Any) -> bool:
    return sample.tokens.equal(other.tokens) if isinstance(sample, Sample) else sample == other


def _labels(names: list[str]) -> list[str]:
    short = [short_name(name) for name in names]
    return short if len(set(short)) == len(short) else names


def _describe(model: Any, used: int, read: int) -> dict[str, Any]:
    config = model.config
    entry = {
        "device": model.device.type,
        "dtype": str(arithmetic_dtype(model)).removeprefix("torch."),
        "documents_used": used,
        "documents_read": read,
        "reach": reach(config),
    }
    if config.model_type == "xpos":
        entry["config"] = {field: getattr(config, field) for field in _RECORDED_FIELDS}
        entry["config"]["training_length"] = config.attention_span
    return entry


def _measure(model: Any, tokenizer: Any, sample: Sample, plan: _Measuring) -> dict[str, Any]:
    """Run the planned measures on one model. Lengths and distances become string keys, as they are in JSON."""
    limit = longest_input(model)
    measured = {}
    lengths = [length for length in plan.lengths if length <= limit]
    if len(lengths) < len(plan.lengths):
        logger.warning("%s cannot read more than %d tokens. Longer lengths are left out.", model.name_or_path, limit)
    if "perplexity" in plan.measures:
        by_length = perplexity_by_length(model, sample, lengths, progress=plan.progress)
        measured["perplexity"] = {str(length): asdict(result) for length, result in by_length.items()}
        for length, result in measured["perplexity"].items():  # Shorter curves are the start of the longest.
            kept = result["loss_by_position"] if int(length) == lengths[-1] else []
            result["loss_by_position"] = [round(loss, 4) for loss in kept]
    if "resolution" in plan.measures and model.config.model_type == "xpos":
        resolutions = {length: measure_resolution(model, sample, length, plan.progress) for length in lengths}
        measured["resolution"] = {
            str(length): {
                "mean": fmean(layers.values()),
                "mean_error": error,
                "layers": {str(i): r for i, r in layers.items()},
            }
            for length, (layers, error) in resolutions.items()
            if layers
        }
    if "recall" in plan.measures:
        wanted = plan.distances or [2**power for power in range(4, int(math.log2(plan.lengths[-1])) + 1)]
        room = min(limit, math.inf if plan.distances else sample.tokens.shape[1])
        if distances := sorted(distance for distance in set(wanted) if tokens_needed(model.config, distance) <= room):
            recall = recall_by_distance(model, sample, distances, progress=plan.progress)
            measured["recall"] = {str(distance): asdict(result) for distance, result in recall.items()}
        else:
            logger.warning("Recall is left out: it needs a length of %d or more.", tokens_needed(model.config, 16))
    if "retrieval" in plan.measures:
        if short := [length for length in lengths if length < SHORTEST]:
            logger.warning(
                "Retrieval needs a length of %d or more. Left out: %s.", SHORTEST, ", ".join(map(str, short))
            )
        options: dict[str, Any] = {"separately": plan.separately, "progress": plan.progress}
        found = retrieval_by_length(model, tokenizer, sample, lengths[len(short) :], **options)
        measured["retrieval"] = {str(length): result.summary() | asdict(result) for length, result in found.items()}
    return measured


def _whole_documents(model: Any, tokenizer: Any, corpus: Documents, plan: _Measuring) -> dict[str, Any]:
    if model.config.model_type != "xpos":
        logger.warning(
            "%s is not an xPos model, so the measure 'documents' is left out: its memory would be unbounded.",
            model.name_or_path,
        )
        return {}
    result = document_perplexity(model, tokenizer, corpus, max_documents=plan.max_documents, progress=plan.progress)
    return {"whole": asdict(result)}
