"""The adaptive part of the KL penalty.

It is a term of the loss, while PPO's fixed part stays in the reward. A weight that moves inside the reward leaves the
critic always behind, and the advantages are then too noisy to pull the policy back.
"""

import math
from dataclasses import dataclass

UNIT = 0.05  # beside advantages of unit spread, whatever the scale of the reward
ONSET = 0.6  # of the target: KL rises with momentum, so braking starts before it is reached
GAIN, MOST_FROM_GAIN = 2.5, 3.0
PATIENCE, MOST_FROM_DEBT = 20, 2.5
SMOOTHING = 0.4


@dataclass(frozen=True)
class KLControl:
    """A proportional-integral controller of the weight's logarithm. KLs are shares of the target."""

    recent: float = 0.0
    debt: float = 0.0  # grows for as long as the KL stays over the target

    def after(self, kl: float, target: float) -> "KLControl":
        recent = self.recent + SMOOTHING * (kl / target - self.recent)
        return KLControl(recent, min(MOST_FROM_DEBT, max(0.0, self.debt + min(1.0, recent - 1) / PATIENCE)))

    @property
    def weight(self) -> float:
        return UNIT * math.expm1(self.debt + min(MOST_FROM_GAIN, max(0.0, GAIN * (self.recent - ONSET))))
