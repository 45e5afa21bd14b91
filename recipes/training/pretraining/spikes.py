"""A batch whose loss leaps, or is not a number, is not learned from."""

import logging
import math
import statistics
from typing import Any

logger = logging.getLogger(__name__)

REMEMBERED, ENOUGH_TO_JUDGE = 64, 16  # steps
DEVIATIONS = 6
LEAST_RISE = 0.3  # nats; with large batches the deviation is tiny
MOST_IN_A_ROW = 5
SAME_LEVEL = 0.15  # relative


def is_spike(carried: dict[str, Any], loss: float, step: int) -> bool:
    """Judges one step against those before it, which `carried` remembers.

    A loss that stays high is the new level, as when the mixture changes, and is learned from again. So is one that
    comes back to an earlier spike's level: that is a rare, harder source and not an instability.
    """
    recent = carried.setdefault("recent_losses", [])
    spike = not math.isfinite(loss)
    if len(recent) >= ENOUGH_TO_JUDGE and not spike:
        spike = loss > statistics.fmean(recent) + max(LEAST_RISE, DEVIATIONS * statistics.pstdev(recent))
        if spike and not carried["spikes_in_a_row"]:
            levels = carried.setdefault("spike_levels", [])
            spike = not any(math.isclose(loss, level, rel_tol=SAME_LEVEL) for level in levels)
            levels += [loss] * spike
        if spike and carried["spikes_in_a_row"] >= MOST_IN_A_ROW:
            logger.warning("The loss has stayed near %.2f, so training goes on from there.", loss)
            recent.clear()
            spike = False
    carried["spikes_in_a_row"] = carried.get("spikes_in_a_row", 0) + 1 if spike else 0
    carried["skipped_steps"] = carried.get("skipped_steps", 0) + spike
    if spike:
        logger.warning("Step %d is skipped: its loss spiked to %.2f.", step, loss)
    else:
        recent[:] = [*recent, loss][-REMEMBERED:]
    return spike
