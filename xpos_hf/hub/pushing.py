"""Publishing a model's folder on the Hugging Face Hub."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token

from ..errors import InputError
from ..support.loading import StrPath, load_config
from ..support.manifest import own_files, read_manifest
from ..support.model_files import (
    LEGAL_FILES,
    OVERRIDING_FILES,
    TEMPLATES_FOLDER,
    TOKENIZER_FILES,
    existing,
    model_files,
    refuse_adapter,
    weight_files,
)
from . import cards
from .evaluation_section import plots_in
from .privacy import is_on_hub, public_recipe, read_recipe
from .retrying import ask_hub
from .stored_cards import without_local_names

logger = logging.getLogger(__name__)

# What to upload under each name in the repository.
Upload = dict[str, Path | bytes]

_WEIGHTS = re.compile(r"model\.safetensors(\.index\.json)?|(adapter_model|model-\d{5}-of-\d{5})\.safetensors")


def push(folder: StrPath, repo_id: str, *, private: bool | None = None, revision: str | None = None) -> str:
    """Upload a saved xPos model to the Hugging Face Hub, in one commit.

    The commit holds the weights, the model's code, the tokenizer and the model card, and also the recipe, the plots and
    a base model's licence where the folder has them. Other files are not uploaded. The names of your local data files
    are removed from the card and the recipe. An earlier model's weights, adapter and tokenizer are deleted from the
    repository. Log in first with `hf auth login`, or set `HF_TOKEN`.

    Args:
        folder: The model's folder, as written by `train`, `convert` or `save_pretrained`.
        repo_id: The repository, such as "your-name/your-model". It is created if it does not exist.
        private: A new repository is private unless this is `False`. An existing repository keeps its visibility, and
            `True` refuses to upload to one that is public.
        revision: The branch to push to, which is created if it does not exist. By default the main branch.

    Returns:
        The URL of the repository.

    Raises:
        InputError: If the folder holds no xPos model, if there is no token, or if the Hub refuses the upload.

    Example:
        >>> from xpos_hf.hub import push
        >>> push("my-model", "your-name/my-model")  # doctest: +SKIP
        'https://huggingface.co/your-name/my-model'
    """
    folder = Path(folder)
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}.")
    load_config(folder)
    refuse_adapter(folder, "a push")
    weights = weight_files(folder)
    if not (folder / "modeling_xpos.py").is_file() or not weights or existing(folder, weights) != set(weights):
        raise InputError(f"{folder} holds no saved xPos model: its weights or its code are missing.")
    repository = Repository.open(repo_id, private=private, revision=revision)
    files = files_to_publish(folder, repository.name)
    repository.commit(files, "Upload the model")
    visible = {file.name for file in folder.glob("[!._]*") if file.is_file()}
    if others := sorted(visible - {*files, *(read_manifest(folder) or ())}):
        logger.info(
            "These files are not part of the model, and were not uploaded: %s.",
            ", ".join(others[:10]) + ", ..." * (len(others) > 10),
        )
    repository.say_how_to_open()
    return repository.url


def files_to_publish(folder: Path, repo_id: str, checkpoint: Path | None = None) -> Upload:
    """Return the files that any push uploads: the model in `folder` or `checkpoint`, and its card, recipe and plots."""
    model = checkpoint or folder
    recorded = read_manifest(folder)
    files: Upload = {name: model / name for name in model_files(model)}
    names = existing(folder, (*LEGAL_FILES, "recipe.yaml", "loss.png"))
    ours = {name for name in names if recorded is None or name in recorded}
    recipe = read_recipe(folder / "recipe.yaml") if "recipe.yaml" in ours else {}
    asked = recipe["card"] if isinstance(recipe.get("card"), dict) else {}
    is_edited = recorded is not None and "README.md" not in own_files(folder)
    stored = cards.card_for_repo(folder, repo_id)
    card = without_local_names(stored, asked, is_edited)
    ours |= {name for name in existing(folder, plots_in(card)) if recorded is None or name in recorded}
    ours -= {"loss.png"} if "(loss.png)" in stored and "(loss.png)" not in card else set()
    files |= {name: folder / name for name in ours}
    if recipe:
        # From another folder, a relative path looks like a Hub name. The card was written where the run was.
        public = public_recipe(recipe, lambda name: is_on_hub(name) and name in card)
        files["recipe.yaml"] = yaml.safe_dump(public, sort_keys=False, allow_unicode=True).encode()
    return files | {"README.md": card.encode()}


@dataclass(frozen=True)
class Repository:
    name: str
    url: str
    revision: str | None
    is_private: bool

    @classmethod
    def open(cls, repo_id: str, *, private: bool | None, revision: str | None) -> "Repository":
        """Make the repository and the branch where they are missing, and check that we may write there."""
        if get_token() is None:
            raise InputError("There is no Hugging Face token. Run `hf auth login`, or set HF_TOKEN.")
        api = HfApi()

        def create() -> "Repository":
            url = api.create_repo(repo_id, private=private is not False, exist_ok=True)
            is_private = api.model_info(url.repo_id).private is not False
            if private and not is_private:
                raise ValueError("it already exists and is public. Make it private, or choose another name")
            if not (revision or "").startswith("refs/pr/"):  # Anyone may add to a pull request of their own.
                api.auth_check(url.repo_id, write=True)
                if revision is not None:
                    api.create_branch(url.repo_id, branch=revision, exist_ok=True)
            return cls(url.repo_id, str(url), revision, is_private)

        return ask_hub(repo_id, create)

    def say_how_to_open(self) -> None:
        if self.is_private:
            logger.info("The repository is private. To open it to all: hf repos settings %s --public", self.name)

    def check_card(self, text: str) -> None:
        # The public ModelCard.validate ignores HF_ENDPOINT in older versions.
        ask_hub(self.name, lambda: HfApi()._validate_yaml(text))  # noqa: SLF001

    def commit(self, files: Mapping[str, Path | bytes], message: str) -> None:
        """Upload `files`, and delete any files of an earlier model that would be loaded with them or instead."""
        api = HfApi()

        def is_outdated(name: str) -> bool:
            is_of_tokenizer = name in TOKENIZER_FILES or name.startswith(f"{TEMPLATES_FOLDER}/")
            is_of_model = name in (*OVERRIDING_FILES, "generation_config.json") or _WEIGHTS.fullmatch(name)
            return bool(is_of_model or (is_of_tokenizer and "tokenizer_config.json" in files))

        def send() -> None:
            left = sorted(set(api.list_repo_files(self.name, revision=self.revision)) - files.keys())
            removals = [CommitOperationDelete(name) for name in left if is_outdated(name)]
            additions = [CommitOperationAdd(name, files[name]) for name in sorted(files)]
            api.create_commit(self.name, [*removals, *additions], commit_message=message, revision=self.revision)

        ask_hub(self.name, send)
