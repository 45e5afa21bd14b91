"""The contract with the private names in internals.py. sacrebleu's are covered by test_metrics.py."""

from inkgpt.recipes.evaluation.internals import attention_implementation
from support.stock_models import stock_model


def test_a_config_knows_its_attention():
    model = stock_model("gpt2")
    assert attention_implementation(model) == "sdpa"
    model.set_attn_implementation("eager")
    assert attention_implementation(model) == "eager"
