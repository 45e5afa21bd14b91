"""How long a run is, in steps or on the clock, and the learning rate along it."""

import math
from dataclasses import dataclass

LINEAR_DECAY = 0.7  # the share of a run that `linear` spends falling; before that the rate is flat
SCHEDULES = {
    "linear": lambda left: min(1.0, left / LINEAR_DECAY),
    "cosine": lambda left: (1 - math.cos(math.pi * left)) / 2,
    "constant_with_warmup": lambda left: 1.0,
}


@dataclass
class Budget:
    """Whichever limit comes first ends the run. Either may be infinite."""

    steps: float
    seconds: float

    def progress(self, step: int, seconds: float) -> float:
        return min(1.0, max(step / self.steps, seconds / self.seconds))

    def last_step(self, step: int, seconds: float, seconds_a_step: float) -> int:
        """Under a clock this is a forecast, until the time is up."""
        steps_left = max(0.0, self.seconds - seconds) / seconds_a_step
        return math.ceil(min(self.steps, step + steps_left))

    def rate(self, schedule: str, warm_up: float, step: int, seconds: float) -> float:
        """The share of the top learning rate for the step after `step`. `warm_up` is steps, or below 1 a share."""
        warmed = step + 1 if warm_up >= 1 else self.progress(step + 1, seconds + seconds / max(1, step))
        return min(warmed / warm_up if warm_up else 1.0, SCHEDULES[schedule](1 - self.progress(step, seconds)))
