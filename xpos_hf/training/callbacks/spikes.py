"""Detecting spikes: sudden rises of the loss or the gradient norm, which often come before a run diverges."""

import logging
import math
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from ..checkpoints.keeping import checkpoints_in, is_whole, step_of

logger = logging.getLogger(__name__)

# A value is a spike if it exceeds the median of the recent calm (spike-free) steps by this ratio, and is also
# `_LEAST_LEAD` times as far above that median as any of them.
_LEAST_RATIO = {"loss": 1.1, "gradient norm": 3.0}
_LEAST_LEAD = 3
_CALM_STEPS = 100
_STEPS_TO_JUDGE_BY = 20


@dataclass
class Spikes:
    """The spike detector's state, saved with each checkpoint. `steps` are the first and last of an ongoing spike."""

    calm: dict[str, list[float]] = field(default_factory=dict)
    steps: list[int] = field(default_factory=list)
    untold: dict[str, float] = field(default_factory=dict)  # The peaks of a spike that has had no warning yet.
    checkpoint_before: int | None = None  # The step of the last checkpoint before the latest spike, which is kept.

    def note(self, step: int, loss: float, norm: float | None, folder: Path) -> None:
        """Record one step. A non-finite gradient norm is ignored, since fp16 loss scaling produces those normally."""
        figures = {"loss": loss} | ({"gradient norm": norm} if norm is not None and math.isfinite(norm) else {})
        if self.steps and step - self.steps[0] >= _CALM_STEPS:  # A spike that lasts this long is the new normal level.
            self.tell(folder)
            self.calm = {}
            self.steps = []
        if not (high := {name: value for name, value in figures.items() if self._is_high(name, value)}):
            self.tell(folder)
            self.steps = []
            self.calm |= {name: [*self.calm.get(name, ()), value][-_CALM_STEPS:] for name, value in figures.items()}
            return
        if not self.steps:
            self.checkpoint_before = max(map(step_of, filter(is_whole, checkpoints_in(folder))), default=None)
        if not self.steps or self.untold:
            self.untold |= {name: max(value, self.untold.get(name, 0)) for name, value in high.items()}
        self.steps = [self.steps[0] if self.steps else step, step]

    def tell(self, folder: Path) -> None:
        """Warn once about each spike: when it ends, or at the next logging step if it has not."""
        if not self.untold:
            return
        first, last = self.steps
        rises = (f"the {name} rose from {median(self.calm[name]):.3g} to {x:.3g}" for name, x in self.untold.items())
        way_back = "No checkpoint came before it."
        if self.checkpoint_before is not None:
            way_back = (
                f"The last checkpoint before it is {folder / f'checkpoint-{self.checkpoint_before}'}. If the run "
            )
            way_back += f"does not recover, go back with --continue --checkpoint {self.checkpoint_before}."
        steps = f"step {first}" if first == last else f"steps {first} to {last}"
        logger.warning("A spike in %s: %s. %s", steps, " and ".join(rises), way_back)
        self.untold = {}

    def _is_high(self, name: str, value: float) -> bool:
        if len(calm := self.calm.get(name, ())) < _STEPS_TO_JUDGE_BY:
            return False
        usual = median(calm)
        return not value <= max(_LEAST_RATIO[name] * usual, usual + _LEAST_LEAD * (max(calm) - usual))
