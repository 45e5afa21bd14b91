"""Two real processes learn what one does."""

import os
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, TrainerCallback
from transformers.distributed import DistributedConfig

from inkgpt.modeling.inference import Engine
from inkgpt.recipes.training.run import Run
from support.processes import launch_variables, on_two_processes
from support.recipes import preference_rows, results, run_recipe, save_tiny_model, saved_weights, write_rows

# Nine rows in steps of four: the last step has one row, and so nothing for the second process.
ROWS, BATCH, STEPS = 9, 4, 3
SUPERVISED = [(recipe, lora) for recipe in ("sft", "reward") for lora in (False, True)]
EVERY_RECIPE = [*SUPERVISED, ("ppo", False), ("ppo", True), ("dpo", False), ("grpo", True)]
CONFIG_OF = {"ddp": "multi_gpu", "fsdp": "fsdp2"}
WRAPPERS = list(CONFIG_OF)
RESUMED = {"ddp": [("sft", True), ("ppo", False)], "fsdp": [("sft", False), ("reward", True), ("ppo", True)]}
IDS = torch.arange(3, 27).view(2, 12)


class Witness(TrainerCallback):
    """Records a run as one process sees it, and can send that process SIGTERM."""

    def __init__(self, stop_at=None):
        self.stop_at, self.seen = stop_at, {}

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.record(f"gradient {state.global_step}", model, lambda parameter: parameter.grad)
        if state.global_step + 1 == self.stop_at:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_train_end(self, args, state, control, model, **kwargs):
        self.record("weight", model, lambda parameter: parameter.detach())
        held = sum((p.to_local() if isinstance(p, DTensor) else p).numel() for p in model.parameters())
        self.seen["share"] = torch.tensor(held / sum(p.numel() for p in model.parameters()))
        self.seen["processes"] = torch.tensor(args.world_size)

    def record(self, kind, model, read):
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                value = read(parameter)
                self.seen[f"{kind}/{name}"] = (value.full_tensor() if isinstance(value, DTensor) else value).clone()


def train(root, name, recipe, lora, wrapper=None, stop_at=None, **flags):
    witness, rank, run_train = Witness(stop_at), os.environ.get("RANK", "0"), Run.train
    flags = {"per_device_train_batch_size": BATCH // int(os.environ.get("WORLD_SIZE", 1))} | flags
    flags |= {"use_peft": lora, "warmup_steps": 0, "max_tokens_per_micro_batch": 64, "learning_rate": 1e-3}
    flags |= {"eval_strategy": "epoch", "eval_dataset_name": root / "held_out.jsonl"}
    if recipe == "grpo":
        flags |= {"per_device_train_batch_size": 2 * flags["per_device_train_batch_size"], "num_generations": 2}
    if recipe in ("ppo", "grpo"):
        flags |= {"reward_model_name_or_path": root / "one-reward-False", "max_completion_length": 4}

    def witnessed(run, trainer, *args, **kwargs):
        trainer.add_callback(witness)
        run_train(run, trainer, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Run, "train", witnessed)
        for variable, value in (launch_variables(CONFIG_OF[wrapper]) if wrapper else {}).items():
            patch.setenv(variable, value)
        run_recipe(recipe, root / "base", root / "rows.jsonl", root / name, **flags)
    save_file(witness.seen, root / f"{name}.{rank}")


def every_scenario(root):
    rank = int(os.environ["RANK"])
    for wrapper in WRAPPERS:
        for recipe, lora in EVERY_RECIPE:
            train(root, f"{wrapper}-{recipe}-{lora}", recipe, lora, wrapper)
        for recipe, lora in RESUMED[wrapper]:
            name = f"resumed-{wrapper}-{recipe}-{lora}"
            with pytest.raises(SystemExit, match="143"):
                train(root, name, recipe, lora, wrapper, stop_at=1 if rank == 1 else None)
            train(root, name, recipe, lora, wrapper)
        with pytest.MonkeyPatch.context() as patch:
            if rank == 1:
                patch.setattr(Engine, "generate_ids", lambda _, prompts, stop_ids, **__: [stop_ids[:1]] * len(prompts))
            train(root, f"empty-{wrapper}", "ppo", False, wrapper)
        train(root, f"bf16-{wrapper}", "ppo", True, wrapper, bf16=True, activation_checkpointing=True)
    with pytest.raises(SystemExit, match="143"):
        train(root, "handed-over", "sft", False, "fsdp", stop_at=1)
    with pytest.raises(SystemExit, match="different runs: seed was 0 and is now 1"):
        train(root, "mismatched", "sft", False, "ddp", seed=rank)

    model = AutoModelForCausalLM.from_pretrained(root / "base", distributed_config=DistributedConfig(tp_size=2))
    query = model.model.layers[0].self_attn.q_proj.weight
    held = query.to_local() if isinstance(query, DTensor) else query
    save_file({"logits": model(IDS).logits.detach(), "query": held.detach()}, root / f"tensor-parallel.{rank}")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("distributed")
    save_tiny_model(root / "base")
    rows = preference_rows(ROWS + 3)
    write_rows(root / "rows.jsonl", rows[:ROWS])
    write_rows(root / "held_out.jsonl", rows[ROWS:])
    for recipe, lora in SUPERVISED:
        train(root, f"one-{recipe}-{lora}", recipe, lora)
    on_two_processes(root / "log", every_scenario, root)
    return root


def seen(root, name, kind, rank=0):
    found = {key: value for key, value in load_file(root / f"{name}.{rank}").items() if key.startswith(kind)}
    assert found
    return found


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(("recipe", "lora"), EVERY_RECIPE)
def test_both_processes_end_with_the_same_weights(root, wrapper, recipe, lora):
    name = f"{wrapper}-{recipe}-{lora}"
    for rank in (0, 1):
        facts = load_file(root / f"{name}.{rank}")
        assert facts["processes"] == 2
        assert facts["share"] == pytest.approx(0.5 if wrapper == "fsdp" else 1, abs=0.01)
    assert_equal(seen(root, name, "weight", 0), seen(root, name, "weight", 1))


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(("recipe", "lora"), SUPERVISED)
def test_two_processes_get_the_gradients_of_one(root, wrapper, recipe, lora):
    two, one = f"{wrapper}-{recipe}-{lora}", f"one-{recipe}-{lora}"
    for step in range(STEPS):
        expected = seen(root, one, f"gradient {step}")
        assert max(gradient.abs().max() for gradient in expected.values()) > 1e-3
        torch.testing.assert_close(seen(root, two, f"gradient {step}"), expected, rtol=1e-3, atol=2e-6)
    assert results(root / two)["eval_loss"] == pytest.approx(results(root / one)["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(("recipe", "lora"), SUPERVISED)
def test_what_they_save_is_the_model_that_one_process_saves(root, wrapper, recipe, lora):
    folders = (root / f"{wrapper}-{recipe}-{lora}", root / f"one-{recipe}-{lora}")
    auto = AutoModelForCausalLM if recipe == "sft" else AutoModelForSequenceClassification
    two, one = (auto.from_pretrained(folder)(IDS).logits for folder in folders)
    torch.testing.assert_close(two, one, rtol=1e-3, atol=1e-4)
    for file in ("model.safetensors", f"checkpoint-{STEPS}/optimizer.safetensors"):
        assert load_file(folders[0] / file).keys() == load_file(folders[1] / file).keys()
    assert {path.name for path in folders[0].iterdir()} == {path.name for path in folders[1].iterdir()}


@pytest.mark.parametrize("lora", [False, True])
def test_sharding_does_not_change_what_ppo_learns(root, lora):
    sharded, whole = (seen(root, f"{wrapper}-ppo-{lora}", "gradient") for wrapper in ("fsdp", "ddp"))
    torch.testing.assert_close(sharded, whole, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_ppo_finishes_when_one_process_has_only_empty_replies(root, wrapper):
    name = f"empty-{wrapper}"
    assert results(root / name)["eval_length"] < results(root / f"{wrapper}-ppo-False")["eval_length"]
    assert_equal(seen(root, name, "weight", 0), seen(root, name, "weight", 1))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_ppo_starts_at_its_reference_in_bfloat16_with_recomputed_activations(root, wrapper):
    name = f"bf16-{wrapper}"
    assert results(root / name)["start_eval_kl"] == pytest.approx(0, abs=1e-4)
    assert_equal(seen(root, name, "weight", 0), seen(root, name, "weight", 1))
    assert {weight.dtype for weight in saved_weights(root / name).values()} == {torch.float32}


@pytest.mark.parametrize(("wrapper", "recipe", "lora"), [(name, *run) for name in WRAPPERS for run in RESUMED[name]])
def test_a_signal_to_one_process_stops_both_and_they_resume(root, wrapper, recipe, lora):
    unbroken = f"{wrapper}-{recipe}-{lora}"
    assert not any(key.startswith("gradient 0") for key in seen(root, f"resumed-{unbroken}", "gradient"))
    assert_equal(saved_weights(root / f"resumed-{unbroken}"), saved_weights(root / unbroken))


def test_one_process_continues_from_the_checkpoint_of_two(root):
    train(root, "handed-over", "sft", False)
    assert not any(key.startswith("gradient 0") for key in seen(root, "handed-over", "gradient"))
    expected = saved_weights(root / "one-sft-False")
    torch.testing.assert_close(saved_weights(root / "handed-over"), expected, rtol=1e-3, atol=2e-5)


def test_the_tensor_parallel_plan_gives_the_same_logits(root):
    model = AutoModelForCausalLM.from_pretrained(root / "base")
    halves = [load_file(root / f"tensor-parallel.{rank}") for rank in (0, 1)]
    assert_equal(torch.cat([half["query"] for half in halves]), model.model.layers[0].self_attn.q_proj.weight.data)
    for half in halves:
        torch.testing.assert_close(half["logits"], model(IDS).logits)
