"""Tiny random InkGPT models, and the slowest, plainest way to decode them."""

import torch

from inkgpt.modeling import InkGPTForCausalLM, preset

SHAPE = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
# They share prefixes long and short; one is repeated, one is a prefix of another, and one is a single token.
PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [5, 6, 7, 8, 9, 40], [7], [5, 6, 7, 8, 9, 10, 11], [5, 6, 7, 8, 9], [5, 6, 99, 3]]
LIMITS = [9, 2, 12, 5, 1, 7]


def random_model(name="tiny", **overrides):
    """Every weight is disturbed, so that a lost bias or a swapped norm shows. A tied head would repeat itself."""
    torch.manual_seed(0)
    model = InkGPTForCausalLM(preset(name, **SHAPE | {"tie_word_embeddings": False} | overrides)).eval()
    with torch.no_grad():
        for key, weight in model.named_parameters():
            weight.add_(torch.randn_like(weight), alpha=1.0 if "embed" in key else 0.2)
    return model


@torch.no_grad()
def plain_greedy(model, prompts=PROMPTS, limits=LIMITS):
    """One prompt at a time, with no cache."""
    replies = []
    for prompt, limit in zip(prompts, limits, strict=True):
        ids = list(prompt)
        for _ in range(limit):
            ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
        replies.append(ids[len(prompt) :])
    return replies
