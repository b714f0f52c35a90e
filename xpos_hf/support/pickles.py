"""A pickled model or cache names the modules that its classes stood in. Those of earlier releases lead to today's."""

import sys
from types import ModuleType

from ..model import cache, modeling_xpos, positions, rotation

_OLD_MODULES: dict[str, dict[str, type]] = {
    "attention": {"XPosAttention": modeling_xpos.XPosAttention, "XPosRMSNorm": modeling_xpos.XPosRMSNorm},
    "cache": {"XPosCache": cache.XPosCache},
    "history": {"History": positions.History},
    "positions": {"BlockRule": positions.BlockRule, "Tokens": positions.Positions},
    "retention": {"XPosRetention": modeling_xpos.XPosRetention},
    "rotation": {"PositionEncoding": rotation.PositionEncoding},
    "storage": {
        kind.__name__: kind for kind in (cache.AppendStorage, cache.Archive, cache.RetentionState, cache.RingStorage)
    },
}


def register_old_modules() -> None:
    for name, classes in _OLD_MODULES.items():
        module = sys.modules[f"xpos_hf.{name}"] = ModuleType(f"xpos_hf.{name}")
        vars(module).update(classes)
