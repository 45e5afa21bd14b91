"""Any other causal model: its own `generate` runs it, and the engine still picks the tokens and ends the replies."""

import copy
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from inkgpt.modeling.inference.reply import Reply
from inkgpt.modeling.inference.sampling import extend


def run_stock(
    model: PreTrainedModel, replies: list[Reply], batch_size: int, context: int, dtype: torch.dtype
) -> Iterator[None]:
    """Yields after each step. `generate` cannot pause, so it runs in a thread."""
    modes = {module: module.training for module in model.modules()}
    model = copy.copy(model.eval())
    model.generation_config = GenerationConfig()  # the checkpoint's penalties would come before ours
    # A model in training has float32 adapters and embeddings beside its 16-bit frozen weights.
    dtypes = {weight.dtype for weight in model.parameters()}
    is_mixed = dtype != torch.float32 and torch.float32 in dtypes and len(dtypes) > 1
    progress: SimpleQueue[bool] = SimpleQueue()

    def work() -> None:
        while waiting := sorted((reply for reply in replies if not reply.done), key=len):
            with torch.autocast(model.device.type, dtype, enabled=is_mixed):
                generate(model, waiting[:batch_size], context, lambda: progress.put(True))

    pool = ThreadPoolExecutor(1)
    try:
        future = pool.submit(work)
        future.add_done_callback(lambda _: progress.put(False))
        while progress.get():
            yield
        future.result()
    finally:
        for reply in replies:  # stops the thread if the caller has left early
            reply.done = True
        pool.shutdown()
        for module, training in modes.items():
            module.training = training


def generate(model: PreTrainedModel, replies: list[Reply], context: int, on_step: Callable[[], None]) -> None:
    """Returns when every reply has ended, or the longest one has filled the context."""
    width = max(map(len, replies))

    def force_our_choice(_: Tensor, scores: Tensor) -> Tensor:
        if rows := [row for row, reply in enumerate(replies) if not reply.done]:
            extend([replies[row] for row in rows], scores[rows].float())
        on_step()
        chosen = torch.tensor([reply.tokens[-1:] or [0] for reply in replies], device=scores.device)
        return torch.zeros_like(scores).scatter_(1, chosen, 1.0)

    def have_ended(*_: Any, **__: Any) -> Tensor:
        return torch.tensor([reply.done for reply in replies], device=model.device)

    ids = [[0] * (width - len(reply)) + reply.prompt + reply.tokens for reply in replies]
    mask = [[0] * (width - len(reply)) + [1] * len(reply) for reply in replies]
    model.generate(
        input_ids=torch.tensor(ids, device=model.device),
        attention_mask=torch.tensor(mask, device=model.device),
        max_new_tokens=min(context - width, max(reply.limit - len(reply.tokens) for reply in replies)),
        use_cache=True,
        logits_processor=[force_our_choice],
        stopping_criteria=[have_ended],
    )
