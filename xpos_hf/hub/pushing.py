"""Publishing a model's folder on the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, RepoUrl, get_token

from ..errors import InputError, first_line
from ..support.folders import LEGAL_FILES, files_matching, model_files
from ..support.loading import StrPath, load_config
from . import cards


def push(folder: StrPath, repo_id: str, *, private: bool | None = None, revision: str | None = None) -> str:
    """Upload the weights, code, tokenizer and card in one commit, and return the repository's address.

    With `private`, a new repository is made private, and an existing public one is refused.
    """
    folder = Path(folder)
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}.")
    load_config(folder)
    if not (folder / "modeling_xpos.py").is_file() or not any(folder.glob("model*.safetensors")):
        raise InputError(f"{folder} holds no saved xPos model: its weights or its code are missing.")
    files = model_files(folder) | files_matching(folder, LEGAL_FILES)

    url = create_repo(repo_id, private=private)
    operations = [CommitOperationAdd(file.relative_to(folder).as_posix(), file) for file in sorted(files)]
    operations.append(CommitOperationAdd("README.md", cards.card_for_repo(folder, url.repo_id).encode()))
    with _refusals(repo_id):
        HfApi().create_commit(url.repo_id, operations, commit_message="Upload the model", revision=revision)
    return str(url)


def create_repo(repo_id: str, *, private: bool | None) -> RepoUrl:
    if get_token() is None:
        raise InputError("There is no Hugging Face token. Run `hf auth login`, or set HF_TOKEN.")
    api = HfApi()
    with _refusals(repo_id):
        url = api.create_repo(repo_id, private=private, exist_ok=True)
        is_public = private and api.model_info(url.repo_id).private is False
    if is_public:
        raise InputError(f"{url.repo_id} already exists and is public. Make it private, or choose another name.")
    return url


@contextmanager
def _refusals(repo_id: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client's network errors share no base class with its others.
        status = getattr(getattr(error, "response", None), "status_code", None)
        reason = getattr(error, "server_message", None) or first_line(error)
        hint = " Check that your token may write there." if status in (401, 403) else ""
        raise InputError(f"Cannot push to {repo_id}: {reason.rstrip('.')}.{hint}") from error
