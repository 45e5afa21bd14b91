"""Whether a model that is 80% sure of its choice is right 80% of the time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from inkgpt.recipes.evaluation.estimates import Estimate, bootstrap

BINS = 10


def calibration(log_likelihoods: Sequence[Sequence[float]], correct: Sequence[float]) -> dict[str, Estimate]:
    """From each question's log-likelihoods of its choices, and whether the likeliest was right."""
    shares = (
        torch.tensor(values, dtype=torch.float64).softmax(0).nan_to_num(1 / len(values)) for values in log_likelihoods
    )
    answers = np.array([(float(share.max()), right) for share, right in zip(shares, correct, strict=True)])
    return {
        "confidence": bootstrap(answers[:, 0], np.mean),
        "ece": bootstrap(answers, expected_calibration_error, higher_is_better=False),
    }


def expected_calibration_error(answers: NDArray[Any]) -> float:
    """answers: [questions, (confidence, correct)]. The bins hold equal numbers of questions, as HELM's do."""
    gaps = (answers[:, 0] - answers[:, 1])[answers[:, 0].argsort(kind="stable")]
    return sum(abs(part.sum()) for part in np.array_split(gaps, BINS)) / len(gaps)
