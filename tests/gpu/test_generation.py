"""The engine and evaluation on the path that a GPU takes."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from inkgpt.modeling.inference import Engine, batching, cache, cuda_graphs
from inkgpt.modeling.kernels.cuda import graphs as graph_pools
from inkgpt.recipes.evaluation.scorer import Request
from inkgpt.recipes.evaluation.subject import Subject
from support.architectures import build_architecture
from support.engines import LIMITS, PROMPTS, plain_greedy, random_model
from support.gpu import DEVICE, HAS_CUDA, KERNEL_DTYPE
from support.tokenizers import tiny_tokenizer

pytestmark = pytest.mark.usefixtures("cuda_path")


@pytest.mark.parametrize(("name", "switches"), [("tiny", {}), ("tiny", {"sliding_window": 3}), ("gpt2", {})])
def test_graphs_change_no_reply_while_the_cache_grows(monkeypatch, name, switches):
    monkeypatch.setattr(cuda_graphs, "SPAN_STEP", 4)
    monkeypatch.setattr(batching, "FIRST_REPLY_CAPACITY", 1)
    monkeypatch.setattr(cache, "PAGE_TOKENS", 1)
    model = random_model(name, **switches)
    engine = Engine(model, dtype=torch.float32, device=DEVICE, batch_size=5, compile=False)
    assert engine.generate_ids(PROMPTS, max_new_tokens=LIMITS) == plain_greedy(model)
    assert engine.idle_graphs.graphs


def test_graphs_serve_later_jobs_and_new_weights(monkeypatch):
    policy = get_peft_model(random_model(), LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))
    engine = Engine(policy, dtype=torch.float32, device=DEVICE, compile=False)
    before = engine.generate_ids(PROMPTS, max_new_tokens=LIMITS)
    monkeypatch.setattr(graph_pools.GraphPool, "capture", lambda *_: pytest.fail("it captured again"))
    with torch.no_grad():
        for weight in policy.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.3)
    engine.refresh()
    assert engine.generate_ids(PROMPTS, max_new_tokens=LIMITS) == plain_greedy(policy) != before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_sampling_in_16_bits_draws_likely_tokens(dtype, quantize):
    model = random_model()
    engine = Engine(model, quantize, dtype=dtype, device=DEVICE, compile=False)
    replies = engine.generate_ids(PROMPTS, max_new_tokens=6, temperature=0.9, top_k=2, top_p=0.99, seed=0)
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        assert (logits[range(6), reply] > logits.topk(2).values[:, 1] - 0.3).all()


@pytest.mark.parametrize("model_type", ["inkgpt", "gemma2", "lfm2"])
def test_evaluation_scores_as_the_plain_float32_model_does(model_type):
    model = random_model(sliding_window=4) if model_type == "inkgpt" else build_architecture(model_type).eval()
    requests = [Request(ids, 2) for ids in PROMPTS if len(ids) > 2]
    tables = [model(torch.tensor([ids])).logits[0, -3:-1].log_softmax(-1) for ids, _ in requests]
    if model_type != "inkgpt":
        model.to(DEVICE, KERNEL_DTYPE)
    scores = Subject(model, tiny_tokenizer(), dtype=KERNEL_DTYPE, device=DEVICE).score(requests)
    for (ids, _), table, actual in zip(requests, tables, scores, strict=True):
        assert actual.log_probs == pytest.approx(table[range(2), ids[-2:]].tolist(), abs=0.1)


@pytest.mark.skipif(not HAS_CUDA, reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_long_prompt_that_shares_a_few_tokens_takes_linear_memory(dtype):
    model = random_model(max_position_embeddings=20_000, head_dim=64, num_attention_heads=16, num_key_value_heads=2)
    engine = Engine(model, dtype=dtype, device=DEVICE)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    engine.generate_ids([[1, 2, 3, 4, *[token] * 16_000] for token in (5, 6)], max_new_tokens=2)
    assert torch.cuda.max_memory_allocated() - before < 2**30  # one layer's dense scores alone would be 16 GiB
