"""The private names that training leans on are still there, with the parameters that we pass."""

import inspect

import pytest
import torch
import trl
from accelerate.utils import DeepSpeedPlugin
from transformers import Trainer, TrainerCallback

from inkgpt.recipes.training.trainer_internals import TrainerHooks
from support.recipes import build_trainer

OVERRIDDEN = [name for name in vars(TrainerHooks) if name.startswith("_") and not name.startswith("__")]


@pytest.mark.parametrize("name", OVERRIDDEN)
def test_an_override_takes_its_original_s_arguments_and_is_still_called(name):
    owners = [owner for owner in (Trainer, trl.SFTTrainer, trl.RewardTrainer) if hasattr(owner, name)]
    assert owners
    for owner in owners:
        original = inspect.signature(getattr(owner, name)).parameters
        inspect.signature(getattr(TrainerHooks, name)).bind(*original)
        assert any(f"self.{name}(" in inspect.getsource(inspect.getmodule(base)) for base in owner.__mro__[:-1])


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (Trainer._clip_grad_norm, ["self", "model"]),
        (Trainer._get_grad_norm, ["self", "model", "grad_norm"]),
        (Trainer._prepare_for_training, ["self", "max_steps", "train_dataloader", "resume_from_checkpoint"]),
        (DeepSpeedPlugin.select, ["self", "_from_accelerator_state"]),
    ],
)
def test_what_we_call_keeps_its_parameters(function, parameters):
    assert list(inspect.signature(function).parameters) == parameters


@pytest.mark.parametrize("limit", [0.01, 1e4])
def test_clipping_inside_the_optimizer_equals_trainer_s(monkeypatch, tiny_base, chat_data, tmp_path, limit):
    watched_norms = []

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            watched_norms.append(torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()]).item())

    def train(name, callbacks):
        flags = {"max_steps": 3, "max_grad_norm": limit, "logging_steps": 1, "bf16": False}
        trainer = build_trainer(monkeypatch, "sft", tiny_base, chat_data, tmp_path / name, **flags)
        for callback in callbacks:
            trainer.add_callback(callback)
        trainer.train()
        assert hasattr(trainer.optimizer.optimizer, "grad_scale") != bool(callbacks)
        norms = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
        return norms, [state["exp_avg"] / min(limit, 1) for state in trainer.optimizer.state.values()]

    (norms, moments), (stock_norms, stock_moments) = train("inside", []), train("stock", [Watch()])
    assert norms == pytest.approx(stock_norms, rel=1e-4)
    assert watched_norms == pytest.approx([min(limit, norm) for norm in norms], rel=1e-4)
    torch.testing.assert_close(moments, stock_moments)
