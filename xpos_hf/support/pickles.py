"""A pickled model or cache names the modules that its classes stood in. Those of earlier releases lead to today's."""

import sys

from ..model import attention, cache, history, positions, retention, rotation, storage


def register_old_modules() -> None:
    for module in (attention, cache, history, positions, retention, rotation, storage):
        sys.modules[module.__name__.replace(".model.", ".")] = module
