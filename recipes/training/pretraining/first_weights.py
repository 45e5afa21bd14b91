"""Where a new model's weights begin. Only their values are special, so the model stays a stock shape."""

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from inkgpt.modeling import InkGPTForCausalLM
from inkgpt.modeling.baselines import NeuralForCausalLM

COUNTED_TOKENS = 4_000_000
PRIOR_COUNT = 20  # keeps a rare token's few neighbours from looking certain
TABLE_LENGTH = 3.4  # of each token's vector
OWN_LOGIT = 5.8  # that a token gives itself through the tied head; the final norm's gain follows from it


@torch.no_grad()
def start_blocks(model: InkGPTForCausalLM) -> None:
    """Each block begins as the identity."""
    for name, weight in model.model.layers.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.zero_()
        elif weight.ndim == 2:
            weight.normal_(std=0.4 * weight.shape[1] ** -0.5)


@torch.no_grad()
def start_table(model: InkGPTForCausalLM | NeuralForCausalLM, windows: Dataset, seed: int) -> None:
    """Tokens with like neighbours begin close together. Counting finds in a second what gradients find slowly."""
    config, table = model.config, model.get_parameter("model.embed_tokens.weight")
    default_shape = {"position_embedding_type": "rotary", "norm_position": "pre"}
    if any(getattr(config, switch, value) != value for switch, value in default_shape.items()):
        return  # the older shapes add positions at a scale of their own
    count = min(len(windows), max(1, COUNTED_TOKENS // windows[0]["tokens"]))
    rows = np.linspace(0, len(windows) - 1, count).astype(int).tolist()
    tokens = np.concatenate([ids[1:] for ids in windows.with_format("numpy")[rows]["input_ids"]]).astype(np.int64)
    torch.manual_seed(seed)
    table += TABLE_LENGTH * word_vectors(tokens, *table.shape).to(table.device)
    model.get_output_embeddings().weight.copy_(table)  # an untied head starts as a tied one does
    gain = model.get_parameter("model.norm.weight")
    gain.fill_(OWN_LOGIT / TABLE_LENGTH / config.hidden_size**0.5)


def word_vectors(tokens: np.ndarray, vocab_size: int, width: int) -> Tensor:
    """[vocab_size, width]: the main directions of each token's left and right neighbours. Unit length, 0 if unseen."""
    pairs, counts = np.unique(tokens[:-1] * vocab_size + tokens[1:], return_counts=True)
    left, right = np.divmod(pairs, vocab_size)
    uses = np.bincount(tokens, minlength=vocab_size)
    affinity = np.log1p(counts * len(tokens) / (uses[left] + PRIOR_COUNT) / (uses[right] + PRIOR_COUNT))
    rows, columns = np.concatenate((left, right)), np.concatenate((right, left + vocab_size))
    values = np.tile(affinity, 2) * uses[columns % vocab_size] ** 0.25  # common neighbours say more
    values /= np.sqrt(np.bincount(rows, values**2))[rows]
    places, shape = torch.from_numpy(np.stack((rows, columns))), (vocab_size, 2 * vocab_size)
    matrix = torch.sparse_coo_tensor(places, values, shape, dtype=torch.float32, check_invariants=True)
    directions, sizes, _ = torch.svd_lowrank(matrix.coalesce(), q=min(width + 1, vocab_size), niter=2)
    vectors = directions[:, 1:] * sizes[1:].sqrt() * torch.from_numpy(uses > 0)[:, None]  # all share the first
    spread = torch.linalg.qr(torch.randn(width, vectors.shape[1]))[0]  # evenly over the channels
    return torch.nn.functional.normalize(vectors @ spread.T)
