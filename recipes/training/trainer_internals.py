"""Every private name of transformers and accelerate that training leans on.

tests/recipes/training/test_trainer_internals.py holds them to their signatures, and pyproject.toml caps the version.
"""

import math
import os
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from accelerate import DistributedType, PartialState
from accelerate.utils import FullyShardedDataParallelPlugin
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import Trainer, TrainerCallback
from transformers.integrations.deepspeed import propagate_args_to_deepspeed, unset_hf_deepspeed_config

from inkgpt.recipes.training import checkpoint, zero


def load_models_whole() -> None:
    """Under FSDP or ZeRO-3, `from_pretrained` can give a process empty or partial weights, to be filled in later.

    Nothing would fill in PPO's reference and reward model, or the base that an adapter is merged into.
    """
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    unset_hf_deepspeed_config()


class TrainerHooks(Trainer):
    def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
        """TRL's tokenizing and cutting: the examples come with both done."""
        return dataset

    def _send_telemetry(self) -> None:
        """A run tells nobody that it is running."""

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # accelerate passes it
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # we never change one in place
        groups = []
        if self.is_fsdp_enabled:
            self.shard_blocks()
            groups = [[*group["params"]] for group in self.create_optimizer().param_groups]
        with zero.without_running_pickles() if self.is_deepspeed_enabled else nullcontext():
            prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        # accelerate looks the optimizer's parameters up again by address, and all empty shards have the same one.
        for number, parameters in enumerate(groups):
            self.optimizer.param_groups[number]["params"] = parameters
        if resume_from_checkpoint:
            checkpoint.restore_optimizer(self, Path(resume_from_checkpoint))
        return prepared

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        if self.state.global_step >= self.state.max_steps:
            self.before_last_checkpoint()
        checkpoint.save(self)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """Nothing to do: `train` has restored the weights before they could be sharded."""

    def _load_optimizer_and_scheduler(self, checkpoint_folder: str) -> None:
        """Trainer's are pickles. Ours are restored once training is prepared."""

    def _load_scaler(self, checkpoint_folder: str) -> None:
        """Restored with the optimizer."""

    def _load_rng_state(self, checkpoint_folder: str) -> None:
        """Nothing to do: every step seeds itself."""

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        optimizer: Any = getattr(self.optimizer, "optimizer", self.optimizer)  # under accelerate's wrapper
        hooks = {type(callback).on_pre_optimizer_step for callback in self.callback_handler.callbacks}
        are_watched = hooks - {TrainerCallback.on_pre_optimizer_step}  # which is promised clipped gradients
        vars(optimizer).pop("grad_scale", None)
        norm = None if are_watched else self.runtime.clip_in_optimizer(optimizer, self.args.max_grad_norm)
        return super()._clip_grad_norm(model) if norm is None else norm

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        grad_norm = super()._get_grad_norm(model, grad_norm)
        if grad_norm is not None and not self.args.fp16:  # there, an overflow only lowers the loss scale
            self.check_finite_later("gradient", grad_norm)
        return grad_norm

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        control = self.control
        self.end_step(waits=control.should_log or control.should_evaluate or control.should_save)
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def end_step(self, waits: bool) -> None:
        """With `waits`, results are about to be read, so the device must have finished."""

    def update_weights(self, model: nn.Module) -> None:
        """What Trainer does after `training_step`, for a step that holds several updates."""
        self._get_grad_norm(model, self._clip_grad_norm(model) if self.args.max_grad_norm > 0 else None)
        self.optimizer.step()
        model.zero_grad()

    def before_last_checkpoint(self) -> None:
        """A trainer's chance to finish the model off."""

    def require_finite(self, what: str, value: float, step: int | None = None) -> None:
        if not math.isfinite(value):
            raise ValueError(
                f"the {what} became {value} at step {step or self.state.global_step + 1}, so training stopped. "
                f"{checkpoint.describe_latest(Path(self.args.output_dir))} Go on with --bf16 false, "
                "or start again in another --output_dir with a lower --learning_rate."
            )

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.accelerator.distributed_type == DistributedType.MULTI_CPU:
            self.shard_on_cpus()
        load_models_whole()  # Trainer has set DeepSpeed's loading up again
        if self.is_fsdp_enabled and not self.accelerator.is_fsdp2:
            raise ValueError("FSDP must be version 2: set fsdp_version to 2 in its config")

    def shard_blocks(self) -> None:
        """Each block is one unit, and all else is another, so tied tables stay together under an adapter too.

        accelerate would split those. It would also gather in bfloat16, which rounds scores and gradients.
        """
        plugin = self.accelerator.state.fsdp_plugin
        options: dict[str, Any] = {"mesh": init_device_mesh(self.args.device.type, (self.args.world_size,))}
        options |= {"offload_policy": plugin.cpu_offload} if plugin.cpu_offload else {}
        for module in [*self.model.modules()][::-1]:
            if type(module).__name__ in self.model._no_split_modules:
                fully_shard(module, reshard_after_forward=plugin.reshard_after_forward, **options)
        fully_shard(self.model, **options)

    def shard_on_cpus(self) -> None:
        """Asked for FSDP or DeepSpeed on CPUs, accelerate silently runs DDP. Both work there, so switch them on."""
        args, state = self.args, self.accelerator.state
        if args.fsdp or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
            state.fsdp_plugin = FullyShardedDataParallelPlugin(**(args.fsdp_plugin_args or {}))
            state.distributed_type, self.is_fsdp_enabled = DistributedType.FSDP, True
        elif args.deepspeed_plugin:
            args.deepspeed_plugin.select(_from_accelerator_state=True)
            state.deepspeed_plugins = args.deepspeed_plugin
            state.distributed_type, self.is_deepspeed_enabled = DistributedType.DEEPSPEED, True
            propagate_args_to_deepspeed(self.accelerator, args)
        PartialState().distributed_type = state.distributed_type  # every new handle on the state copies it from here
