"""Signs that reinforcement learning has gone wrong, from the figures of its rounds."""

from dataclasses import dataclass
from statistics import fmean

Figures = dict[str, float]

WINDOW = 5  # rounds; one round alone is too noisy to stop a run for
COLLAPSE = 0.5


@dataclass
class Limits:
    max_kl: float
    may_repeat: bool  # where a program checks the answer, right replies are all alike

    def broken_by(self, now: Figures, start: Figures) -> str | None:
        if now["kl"] > self.max_kl:
            return f"the policy ran away from its reference: its KL is {now['kl']:.1f}, over --max_kl {self.max_kl:g}"
        if now["empty_rate"] > max(COLLAPSE, start["empty_rate"] + 0.3):
            return f"the replies collapsed: {now['empty_rate']:.0%} of them are empty"
        if not self.may_repeat and now["diversity"] < COLLAPSE * start["diversity"]:
            change = f"{start['diversity']:.2f} to {now['diversity']:.2f}"
            return f"the replies collapsed into repetition: their diversity fell from {change}"
        return None


def mean_of(rounds: list[Figures]) -> Figures:
    return {name: fmean(figures[name] for figures in rounds) for name in rounds[0]}


def warnings_for(now: Figures, start: Figures) -> list[str]:
    halved = [name for name in ("length", "diversity") if now[name] < COLLAPSE * start[name]]
    return [f"the replies' {name} has halved" for name in halved]
