"""Next-token loss on windows of packed text. A window is its inputs and one more token, the last target."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from inkgpt.modeling.baselines import NeuralForCausalLM
from inkgpt.modeling.kernels.fast_path import get_transformers_model
from inkgpt.modeling.kernels.hardware import copy_to_device
from inkgpt.modeling.kernels.heads import LogitTransform
from inkgpt.modeling.kernels.linear_logprobs import compute_target_log_probs
from inkgpt.modeling.scoring import build_batch, compute_log_probs_at


def split_documents(window: np.ndarray, bos_id: int | None) -> list[Any]:
    """The inputs, cut before each `bos_id`: the last target of one document, and the first input of the next."""
    return np.split(window[:-1], np.flatnonzero(window[1:-1] == bos_id) + 1)


def compute_loss(model: nn.Module, windows: Sequence[np.ndarray], bos_id: int | None) -> Tensor:
    """The cross-entropy, summed over all targets. With a `bos_id`, documents do not attend to each other."""
    batch = build_batch([[document] for window in windows for document in split_documents(window, bos_id)], model)
    targets = copy_to_device(np.concatenate([window[1:] for window in windows], dtype=np.int64), batch.device)
    if isinstance(get_transformers_model(model), NeuralForCausalLM):  # the GPT's head, so that training times compare

        def read_out(head: nn.Module, hidden: Tensor) -> Tensor:
            return compute_target_log_probs(head, hidden[0], targets, LogitTransform(), is_exact=not model.training)

        return -model(**batch.inputs, read_out=read_out).logits.sum()
    indices = copy_to_device(torch.from_numpy(np.concatenate(batch.token_indices)), batch.device)
    return -compute_log_probs_at(model, batch, indices, targets, is_exact=not model.training).sum()
