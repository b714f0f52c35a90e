"""Fetching the files that a conversion needs from the Hub."""

import logging
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, list_repo_files

from ..errors import InputError, first_line
from ..support.folders import writing_to
from ..support.loading import access_problem
from ..support.model_files import LEGAL_FILES, weight_files

logger = logging.getLogger(__name__)

_WANTED = ("model*.safetensors", "*.json", "chat_template.jinja", *LEGAL_FILES)


def download(name: str) -> Path:
    """Download a model's files, and return their folder.

    They are fetched one by one, since `snapshot_download` silently returns whatever is cached if it cannot list them.
    """
    logger.info("Downloading %s.", name)
    try:
        with writing_to(Path(constants.HF_HUB_CACHE), "Make room, or set HF_HOME to a folder on another disk."):
            folder = Path(hf_hub_download(name, "config.json")).parent  # It is named after the commit.
            for file in _wanted_files(name, folder):
                hf_hub_download(name, file, revision=folder.name)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(access_problem(name, error) or f"Cannot download {name}: {first_line(error)}") from error
    return folder


def _wanted_files(name: str, cached: Path) -> list[str]:
    try:
        files = list_repo_files(name)
    except Exception as error:  # A failed connection has no common class across versions of the client.
        if not weight_files(cached):
            raise InputError(f"Cannot download {name}: {first_line(error)}") from error
        logger.warning("Using only the cached files of %s, which may lack its licence: %s", name, first_line(error))
        return []
    return [file for file in files if "/" not in file and any(fnmatchcase(file, pattern) for pattern in _WANTED)]
