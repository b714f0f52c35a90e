"""A whole run: from a recipe and a source of text to a folder that loads."""

import copy
import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate.utils import broadcast_object_list
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments, set_seed

from ..configuration_xpos import XPosConfig
from ..data import Corpus, collate_rows, hold_out, pack_documents, train_tokenizer
from ..data.parts import Documents
from ..data.sources import choose_split, find_splits
from ..errors import InputError, first_line
from ..hub import cards, pushing
from ..modeling_xpos import XPosForCausalLM
from ..support.folders import copy_legal_files
from ..support.loading import StrPath, load_config, load_model, load_tokenizer
from ..support.plots import plot_training
from .folder import RunFolder, last_whole_checkpoint
from .recipe import Recipe
from .trainer import SETUP_ERRORS, RecipeTrainer, training_arguments

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

_SHAPE_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "attention_bias", "mlp_bias", "tie_word_embeddings", "retention_layers"),
)


def train(recipe: Recipe, source: StrPath, output: StrPath, *, overwrite: bool = False) -> dict[str, float]:
    """Train, or resume, and leave the model, tokenizer, card, recipe and loss plot in `output`.

    Args:
        source: As for `load_documents`.
        overwrite: Replace a finished run, or another recipe's. A folder that holds no run is never replaced.

    Returns:
        The last validation's `eval_loss` and `eval_perplexity`.
    """
    output = Path(output)
    _check_model_section(recipe, output)
    args = training_arguments(recipe, output)
    folder, tokenizer, texts, checkpoint = _on_main_process(args, lambda: _prepare(recipe, source, args, overwrite))
    training_rows, validation_rows = _pack(recipe, tokenizer, texts, args)  # From the cache, by now.

    started = False

    def write_card(results: dict[str, str]) -> None:
        name = args.hub_model_id or output.resolve().name
        cards.write_training_card(output, name, config, parameters, dataclasses.asdict(recipe), str(source), results)

    def take_folder() -> None:
        """Only now, so that a setting which fails leaves an earlier run as it was."""
        nonlocal started
        started = True
        if args.should_save:
            folder.claim()
            (output / "recipe.yaml").write_text(recipe.to_yaml(), encoding="utf-8")
            write_card({})  # For pushes in the middle of training.
            if recipe.start_from is not None:
                copy_legal_files(Path(recipe.start_from), output)

    try:
        set_seed(args.seed)
        model = _build_model(recipe, tokenizer)
        config, parameters = model.config, model.num_parameters()
        trainer = RecipeTrainer(
            take_folder,
            model=_with_lora(model, recipe) if recipe.lora.rank else model,
            args=args,
            train_dataset=training_rows,
            eval_dataset=validation_rows,
            data_collator=collate_rows,
            processing_class=tokenizer,
        )
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    except SETUP_ERRORS as error:
        if started or isinstance(error, InputError):
            raise
        raise InputError(f"The recipe cannot work: {first_line(error)}") from error
    metrics = {name: _final_validation(trainer)[name] for name in ("eval_loss", "eval_perplexity")}
    _save(trainer, recipe, output)

    if args.should_save:
        plot_training(trainer.state.log_history, output / "loss.png")
        write_card(_results(trainer, metrics))
        folder.finish()
        logger.info("Saved the model in %s.", output)
        if recipe.training.get("push_to_hub"):
            _push(trainer, output)
    return metrics


def _on_main_process(args: TrainingArguments, work: Callable[[], Result]) -> Result:
    """Every process gets the main one's result, or its refusal."""
    outcome: Any = None
    if args.process_index == 0:
        try:
            outcome = work()
        except (InputError, OSError) as error:
            outcome = error
    if args.world_size > 1:
        [outcome] = broadcast_object_list([outcome])
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _check_model_section(recipe: Recipe, output: Path) -> None:
    if recipe.start_from is None and not recipe.model:
        raise InputError("The recipe describes no model. Give it a model section, or a checkpoint with --from.")
    if recipe.start_from is not None and Path(recipe.start_from).resolve().is_relative_to(output.resolve()):
        raise InputError(f"{output} holds the model to start from. Choose another --output.")
    if recipe.lora.rank < 0 or (recipe.lora.rank and recipe.start_from is None):
        raise InputError("lora.rank must be 0, or positive with a checkpoint to tune: see --from.")
    _config(recipe)


def _config(recipe: Recipe, **from_tokenizer: Any) -> Any:
    try:
        if recipe.start_from is None:
            return XPosConfig(**recipe.model | from_tokenizer)
        config = load_config(recipe.start_from)
        if config.model_type != "xpos":
            raise InputError(f"{recipe.start_from} is a {config.model_type} model. Run `xpos-hf convert` on it first.")
        for name in _SHAPE_FIELDS:
            if recipe.model.get(name, getattr(config, name)) != getattr(config, name):
                raise InputError(f"model.{name} differs from that of {recipe.start_from}, whose weights would not fit.")
        config.update(recipe.model)
        config.check_values()
        return config
    except ValueError as error:
        raise InputError(str(error)) from None


def _prepare(
    recipe: Recipe, source: StrPath, args: TrainingArguments, overwrite: bool
) -> tuple[RunFolder, PreTrainedTokenizerBase, tuple[Documents, Documents], Path | None]:
    """Read, check and tokenize, without touching the folder."""
    data, output = recipe.data, Path(args.output_dir)
    reading = {name: getattr(data, name) for name in ("text_column", "config", "separator", "encoding")}
    splits = find_splits(str(source), data.config)
    corpus = Corpus.open(source, split=choose_split(splits, data.split, str(source)), **reading)
    folder = RunFolder(output, recipe, corpus.identity, args.world_size, overwrite)
    if args.push_to_hub:
        pushing.create_repo(args.hub_model_id or output.resolve().name, private=args.hub_private_repo)

    validation_split = data.validation_split
    if validation_split is None:
        offered = splits.get("validation")
        validation_split = "validation" if offered and tuple(offered) != corpus.files else None
    if len(splits) > 1:
        logger.info("The data has the splits %s. Training on %s.", ", ".join(splits), data.split or "train")
    if validation_split is None:
        texts = hold_out(corpus, data.validation_fraction)
    else:
        logger.info("Validating on the split %r.", validation_split)
        texts = corpus, Corpus.open(source, split=validation_split, **reading)

    checkpoint = last_whole_checkpoint(output) if folder.resumes else None
    if given := checkpoint or data.tokenizer or recipe.start_from:
        tokenizer = load_tokenizer(given)
    else:
        logger.info("Training a tokenizer.")
        tokenizer = train_tokenizer(texts[0], _config(recipe).vocab_size, max_characters=data.tokenizer_characters)
    if recipe.start_from is not None and len(tokenizer) > _config(recipe).vocab_size:
        raise InputError(f"The tokenizer has a larger vocabulary than the model in {recipe.start_from}.")
    logger.info("Tokenizing.")
    _pack(recipe, tokenizer, texts, args)
    if checkpoint is not None:
        logger.info("Resuming from %s.", checkpoint)
    return folder, tokenizer, texts, checkpoint


def _pack(
    recipe: Recipe, tokenizer: PreTrainedTokenizerBase, texts: tuple[Documents, Documents], args: TrainingArguments
) -> tuple[Any, Any]:
    data, training_length = recipe.data, _config(recipe).training_length
    row_length = data.row_length or training_length
    training = pack_documents(
        texts[0],
        tokenizer,
        row_length,
        separate_documents=data.separate_documents,
        training_length=training_length,
        streaming=data.streaming,
        seed=args.seed if args.data_seed is None else args.data_seed,
    )
    validation = pack_documents(
        texts[1], tokenizer, row_length, separate_documents=data.separate_documents, keep_remainder=True
    )
    count = min(len(validation), max(1, data.validation_tokens // row_length))
    return training, validation.select([row * len(validation) // count for row in range(count)])


def _build_model(recipe: Recipe, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    if recipe.start_from is not None:
        # Small updates vanish in 16-bit weights. Autocast keeps the arithmetic fast.
        return load_model(recipe.start_from, dtype=torch.float32, **recipe.model)
    special = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    model = XPosForCausalLM(_config(recipe, vocab_size=len(tokenizer), **special))
    # Set afterwards, as an embedding never learns at its pad token, which here also ends documents.
    model.config.pad_token_id = model.generation_config.pad_token_id = tokenizer.pad_token_id
    return model


def _with_lora(model: PreTrainedModel, recipe: Recipe) -> Any:
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError:
        raise InputError("LoRA needs PEFT: pip install peft.") from None
    lora = recipe.lora
    targets = "all-linear" if lora.target_modules == ["all-linear"] else lora.target_modules
    settings = {"r": lora.rank, "lora_alpha": lora.alpha, "lora_dropout": lora.dropout}
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=targets, **settings))


def _final_validation(trainer: RecipeTrainer) -> dict[str, float]:
    for entry in reversed(trainer.state.log_history):
        if "eval_loss" in entry and entry["step"] == trainer.state.global_step:
            return entry
    trainer.evaluate()
    return trainer.state.log_history[-1]


def _save(trainer: RecipeTrainer, recipe: Recipe, output: Path) -> None:
    if not recipe.lora.rank:
        trainer.save_model(_internal_call=True)  # Otherwise it would push, with the stock card.
        return
    trainer.save_model(str(output / "adapter"), _internal_call=True)
    if trainer.args.should_save:
        from peft import PeftModel

        base = _build_model(recipe, trainer.processing_class)  # The trained one may be sharded.
        merged = PeftModel.from_pretrained(base, output / "adapter", torch_device="cpu").merge_and_unload()
        merged.config.use_cache, merged.generation_config = True, copy.deepcopy(trainer.model.generation_config)
        merged.save_pretrained(output)
        trainer.processing_class.save_pretrained(output)


def _results(trainer: RecipeTrainer, metrics: dict[str, float]) -> dict[str, str]:
    return {
        "Steps": f"{trainer.state.global_step:,}",
        "Tokens seen": f"{trainer.state.num_input_tokens_seen:,}",
        "Validation loss": f"{metrics['eval_loss']:.4f}",
        "Validation perplexity": f"{metrics['eval_perplexity']:.2f}",
    }


def _push(trainer: RecipeTrainer, output: Path) -> None:
    args = trainer.args
    try:
        url = pushing.push(output, trainer.hub_model_id, private=args.hub_private_repo, revision=args.hub_revision)
    except InputError as error:
        raise InputError(f"{error} The model is safe in {output}: send it later with `xpos-hf push`.") from error
    logger.info("Pushed to %s", url)
