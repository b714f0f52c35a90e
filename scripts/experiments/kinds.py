"""The kinds of model that the paper's experiment compares."""

import argparse
from typing import Any

from xpos_hf import XPosConfig
from xpos_hf.training import Recipe, load_recipe
from xpos_hf.training.recipe.schema import parse_settings

NAMES = {
    "xpos": "xPos",
    "rope": "RoPE",
    "alibi": "ALiBi",
    "xpos-quarter": "xPos, base ÷ 4",
    "xpos-fourfold": "xPos, base × 4",
    "retention": "Retention",
    "mixed": "Mixed",
}
ATTENTION = list(NAMES)[:5]

# The experiments start from the config's default, and not from the shipped recipes' larger scale base.
PAPERS_BASE: dict[str, Any] = {"model.xpos_scale_base": None}


def recipe_of(args: argparse.Namespace, kind: str, settings: dict[str, Any]) -> Recipe:
    given = PAPERS_BASE | parse_settings(args.set) | settings
    config = XPosConfig(**load_recipe(args.recipe, given).model)
    own: dict[str, Any] = {
        "xpos": {},
        "rope": {"model.position_embedding_type": "rope"},
        "alibi": {"model.position_embedding_type": "alibi"},
        "xpos-quarter": {"model.xpos_scale_base": config.xpos_scale_base / 4},
        "xpos-fourfold": {"model.xpos_scale_base": config.xpos_scale_base * 4},
        "retention": {"model.retention_layers": list(range(config.num_hidden_layers))},
        "mixed": {"model.retention_layers": list(range(0, config.num_hidden_layers, 2))},
    }
    return load_recipe(args.recipe, given | own[kind])
