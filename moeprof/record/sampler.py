"""Choosing the steps whose spans are timed."""

import random
from collections import Counter
from collections.abc import Hashable

from moeprof.record.budget import Budget

#: Samples that each new shape gets as soon as the budget allows, so that a short run has phases.
FIRST_SAMPLES = 12
#: The part of the budget that goes to shapes which have had those.
STEADY_SHARE = 1 / 3
#: Step times come from unsampled steps, so no budget samples more than this.
MAX_PROBABILITY = 0.5
#: A batch size with no sample in this many steps is new again, so that later stretches have phases.
STALE_STEPS = 100_000
MAX_SHAPES = 4096
LEAST_PATIENCE_S, PATIENCE_STEPS = 0.02, 1.5
_LONGEST_FIRST_GAP = 3

#: A shape's labels, of which the last is its band of context.
Key = tuple[Hashable, ...]


class Shape:
    """The steps of one kind, k, batch size and band of context."""

    __slots__ = ("free", "group", "owed", "patience_s", "probability", "since_sample", "stale_at")

    def __init__(self, group: Key, probability: float) -> None:
        #: What it shares with the shapes that differ in context alone.
        self.group = group
        self.owed = FIRST_SAMPLES
        self.probability = probability
        self.since_sample = _LONGEST_FIRST_GAP
        #: The step at which to ask whether its group's last sample is too old.
        self.stale_at = 0
        #: Its spans don't disturb a step's time, so every step is sampled that the budget allows.
        self.free = False
        #: One of its steps is late after this long, and the watchdog then looks at it.
        self.patience_s = LEAST_PATIENCE_S

    def note_time(self, step_ms: float) -> None:
        """Patience follows the steps' times, though one stall barely moves it."""
        wanted_s = min(PATIENCE_STEPS * step_ms / 1000, 2 * self.patience_s)
        self.patience_s = max(0.7 * self.patience_s + 0.3 * wanted_s, LEAST_PATIENCE_S)


class Sampler:
    """Samples each shape at the rate that its measured cost allows.

    The choice is random, so that it can't fall into step with periodic work. The draws are the
    same in every process, one a step, so that ranks sample the same steps.
    """

    def __init__(self, budget: Budget, every: int | None) -> None:
        self.every = every
        self.enabled = every is not None or budget.share > 0
        self.shapes: dict[Key, Shape] = {}
        #: The latest step's draw, from 0 to 1.
        self.draw = 0.0
        #: How many there have been, by which samples grow stale.
        self.steps = 0
        self._budget = budget
        self._next_draw = random.Random(0).random
        self._samples: Counter[Key] = Counter()
        #: The step of each group's last sample.
        self._sampled_at: dict[Key, int] = {}

    def shape(self, key: Key) -> Shape:
        if key not in self.shapes and len(self.shapes) >= MAX_SHAPES:
            key = ()
        fresh = Shape(key[:-1], 1 / self.every if self.every else 0.0)
        fresh.owed *= self.enabled
        return self.shapes.setdefault(key, fresh)

    def choose(self, shape: Shape) -> bool:
        """Whether to sample this step. Call it once for every step."""
        self.draw = draw = self._next_draw()
        self.steps += 1
        if self.steps > shape.stale_at:
            self._renew(shape)
        if not (shape.owed or shape.free or draw < shape.probability):
            return False
        appetite = 1.0 if self.every else self._budget.appetite(self._samples[shape.group])
        chance = 1.0 if shape.free else shape.probability
        if shape.owed and shape.since_sample:
            overdue = shape.since_sample >= _LONGEST_FIRST_GAP and appetite == 1
            chance = max(chance, 1.0 if overdue else MAX_PROBABILITY)
        if draw >= chance * appetite:
            shape.since_sample += 1
            return False
        shape.since_sample = 0
        self._count(shape, 1)
        return True

    def learn(self, shape: Shape, step_ms: float, cost_ms: float) -> None:
        """Set a shape's rate from what one of its samples cost."""
        if self.every is None:
            allowed = STEADY_SHARE * self._budget.share * step_ms / max(cost_ms, 1e-6)
            # One stalled step must not buy a long stretch of samples.
            shape.probability = min(allowed, MAX_PROBABILITY, 1.25 * shape.probability or 1)

    def refund(self, shape: Shape, *, first: bool = True) -> None:
        """A sample gave no phases, as when a twin wasn't ready yet, so another is due."""
        self._count(shape, -1)
        self._samples[shape.group] += not first

    def reassign(self, assumed: Shape, actual: Shape, sampled: bool) -> None:
        """A step turned out to be of another shape, which the next one is then likely to be too."""
        if actual is not assumed:
            self._count(actual, sampled)
            if actual.owed:
                assumed.owed = assumed.owed or 1
                self._samples[assumed.group] = self._samples[actual.group]

    def start_afresh(self) -> None:
        """Every batch size is new again, as after a long absence."""
        self.steps += STALE_STEPS

    def _renew(self, shape: Shape) -> None:
        shape.stale_at = self._sampled_at.get(shape.group, 0) + STALE_STEPS
        if self.steps > shape.stale_at:
            shape.stale_at, self._samples[shape.group] = self.steps + STALE_STEPS, 0
            shape.owed = max(shape.owed, self.enabled)

    def _count(self, shape: Shape, samples: int) -> None:
        if samples > 0:
            self._sampled_at[shape.group] = self.steps
        shape.owed = min(max(shape.owed - samples, 0), FIRST_SAMPLES)
        self._samples[shape.group] = min(
            max(self._samples[shape.group] + samples, 0), FIRST_SAMPLES
        )
