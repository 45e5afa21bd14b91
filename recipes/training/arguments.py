"""The flags that every training recipe shares."""

import os
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar

import torch
from transformers import TrainingArguments
from transformers.integrations import get_available_reporting_integrations

from inkgpt.modeling.kernels.hardware import pick_device, pick_dtype
from inkgpt.modeling.kernels.placement import Placement, choose_placement
from inkgpt.recipes.command_line import flag
from inkgpt.recipes.extras import require_extra


@dataclass
class ModelArguments:
    model_name_or_path: str | None = flag(None, "a Hub id or folder; left out, a small model fit for a laptop")
    model_revision: str | None = flag(None, "a branch, tag or commit on the Hub")
    trust_remote_code: bool = flag(False, "run code that comes with a model; InkGPT's own models never need this")
    attn_implementation: str | None = flag(None, "sdpa or eager")
    use_peft: bool = flag(False, "train a LoRA adapter and merge it at the end")
    lora_r: int = flag(16, "the adapter's rank")
    lora_alpha: int = flag(32, "the adapter's output is scaled by lora_alpha / lora_r")
    lora_dropout: float = flag(0.0, "dropout on the adapter's input; ppo, dpo and grpo ignore it")
    lora_target_modules: list[str] | None = flag(None, "layers to adapt; left out, every projection in the blocks")
    use_rslora: bool = flag(False, "scale by lora_alpha / sqrt(lora_r) instead")
    use_dora: bool = flag(False, "also learn each output's magnitude")
    load_in_8bit: bool = flag(False, "hold the frozen projections in int8 while LoRA trains")
    load_in_4bit: bool = flag(False, "QLoRA: hold the frozen projections in NF4 while LoRA trains")
    num_virtual_tokens: int = flag(0, "in sft, tune a soft prompt of this many tokens in place of LoRA")

    def __post_init__(self) -> None:
        changed = [name for name, value in self.peft().items() if value != getattr(ModelArguments, name)]
        if changed and not self.use_peft:
            raise ValueError(f"--{changed[0]} is a setting of LoRA or prompt tuning, which are off; add --use_peft")
        if self.num_virtual_tokens < 0:
            raise ValueError("--num_virtual_tokens cannot be negative")
        if self.num_virtual_tokens and changed[0] not in ("load_in_8bit", "load_in_4bit", "num_virtual_tokens"):
            raise ValueError(f"--{changed[0]} is a setting of LoRA, and --num_virtual_tokens trains no LoRA")
        if self.load_in_4bit and self.load_in_8bit:
            raise ValueError("give only one of --load_in_4bit and --load_in_8bit")
        if self.load_in_4bit:
            require_extra("qlora", "bitsandbytes")

    @property
    def quantization_bits(self) -> int | None:
        return 4 if self.load_in_4bit else 8 if self.load_in_8bit else None

    def peft(self) -> dict[str, Any]:
        others = ("use_dora", "load_in_8bit", "load_in_4bit", "num_virtual_tokens")
        return {name: value for name, value in asdict(self).items() if "lora" in name or name in others}


# Inherited flags that would change what is learned or saved, and that the fast path does not implement.
UNSUPPORTED = {
    "activation_offloading": "use --activation_checkpointing",
    "auto_find_batch_size": "batches are already cut to fit memory; see --max_tokens_per_micro_batch",
    "chat_template_path": "save the template with the model's tokenizer",
    "enable_jit_checkpoint": "SIGTERM already saves a checkpoint",
    "eos_token": "the chat template decides what ends a turn",
    "ignore_data_skip": "a resumed run always continues where it stopped",
    "label_smoothing_factor": "the loss is plain cross-entropy",
    "load_best_model_at_end": "the last step is saved",
    "model_init_kwargs": "use the model flags",
    "neftune_noise_alpha": "embeddings get no noise",
    "packing": "every batch is already packed, without padding",
    "parallelism_config": "training is data-parallel: DDP, FSDP2 or DeepSpeed",
    "resume_from_checkpoint": "the same command resumes by itself",
    "save_only_model": "use --save_strategy no",
    "truncation_mode": "conversations keep their beginning",
    "use_liger_kernel": "the model has its own fast path",
}
LEARNING_SETTINGS = (
    "learning_rate",
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
    "warmup_steps",
    "optim",
    "optim_args",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "max_grad_norm",
    "disable_dropout",
    "dataloader_drop_last",
    "train_sampling_strategy",
    "seed",
    "data_seed",
)


@dataclass
class RunConfig(TrainingArguments):
    """TrainingArguments whose defaults suit the machine at hand."""

    recipe: ClassVar[str]
    learning_rates: ClassVar[tuple[float, float]]  # for full fine-tuning and for LoRA
    recipe_settings: ClassVar[tuple[str, ...]]  # what the recipe adds to LEARNING_SETTINGS

    output_dir: str | None = flag(None, "where the model goes; left out, runs/RECIPE")
    learning_rate: float | None = flag(None, "left out, it suits the recipe and whether LoRA is on")
    num_train_epochs: float = flag(1.0, "passes over the data")
    warmup_steps: float = flag(0.05, "a number of steps, or below 1 a share of the run")
    disable_dropout: bool = flag(True, "train without the model's own dropout")
    bf16: bool | None = flag(None, "compute in bfloat16 on float32 weights; left out, where the hardware has it")
    fp16: bool | None = flag(None, "compute in float16 with loss scaling; left out, on a GPU that lacks bfloat16")
    torch_compile: bool | None = flag(None, "compile the blocks; left out, when the run is long enough to repay it")
    max_tokens_per_micro_batch: int | None = flag(None, "changes memory and speed, not the gradients")
    eval_strategy: str = flag("epoch", "`no` holds nothing out", choices=["no", "steps", "epoch"])
    eval_on_start: bool = flag(True, "evaluate before the first step too")
    logging_steps: float = flag(10, "a number of steps, or below 1 a share of the run")
    report_to: list[str] | None = flag(None, "where else to log, such as tensorboard or wandb")
    save_minutes: float = flag(10.0, "minutes between checkpoints")
    save_steps: float = flag(0, "also make a checkpoint every so many steps")
    save_total_limit: int | None = flag(1, "how many checkpoints to keep")
    dry_run: bool = flag(False, "show the examples, their lengths and estimates of time and memory; train nothing")

    def __post_init__(self) -> None:
        if problems := self.problems():
            raise ValueError("; ".join(problems))
        self.report_to = self.trackers()
        self.output_dir = self.output_dir or f"runs/{self.recipe}"
        # Only the product matters, since micro-batches are cut by tokens.
        self.per_device_train_batch_size *= self.gradient_accumulation_steps
        self.gradient_accumulation_steps = 1

        # Without use_cpu, the processes of a CPU launch would each train a copy alone.
        self.use_cpu = self.use_cpu or pick_device().type == "cpu" or os.environ.get("ACCELERATE_USE_CPU") == "True"
        if self.bf16 is None:
            launched_with = os.environ.get("ACCELERATE_MIXED_PRECISION")
            native = pick_dtype(torch.device("cpu") if self.use_cpu else pick_device())
            if self.fp16 is None:
                self.fp16 = launched_with == "fp16" or (native == torch.float16 and launched_with != "bf16")
            self.bf16 = not self.fp16 and (native == torch.bfloat16 or launched_with == "bf16")
        self.fp16 = bool(self.fp16)

        # The trainer settles these two once it has seen the data; None means that it chooses.
        self.compile_blocks, self.torch_compile = self.torch_compile, False
        asked = (self.activation_checkpointing, self.gradient_checkpointing)
        self.recompute_activations = next((value for value in asked if value is not None), None)
        self.activation_checkpointing = self.gradient_checkpointing = False

        self.ddp_find_unused_parameters = bool(self.ddp_find_unused_parameters)
        self.ddp_broadcast_buffers = False
        self.logging_nan_inf_filter = False  # it synchronizes in every step, and such a loss stops the run anyway
        super().__post_init__()
        self.mixed_precision = "bf16" if self.bf16 else "fp16" if self.fp16 else "no"
        self.eval_on_start = self.eval_on_start and self.do_eval

    def problems(self) -> list[str]:
        """Everything wrong with the flags, so that one try shows it all."""
        known = self.__dataclass_fields__
        changed = (name for name in UNSUPPORTED if name in known and getattr(self, name) != known[name].default)
        problems = [f"--{name} is not supported: {UNSUPPORTED[name]}" for name in changed]
        if self.max_steps == 0:
            problems.append("--max_steps must be above 0")
        if missing := [
            name for name in self.trackers() if name not in ("all", *get_available_reporting_integrations())
        ]:
            problems.append(f"--report_to {missing[0]} is unknown or not installed (pip install {missing[0]})")
        if self.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
            problems.append("--lr_scheduler_type must depend on the step alone, so that a run can resume")
        return problems + self.not_positive(
            "per_device_train_batch_size",
            "gradient_accumulation_steps",
            "num_train_epochs",
            "max_tokens_per_micro_batch",
            "save_total_limit",
            "max_length",
        )

    def unimplemented(self, stock_config: type, *handled_elsewhere: str) -> list[str]:
        """TRL's own flags that were changed, but that the fast path would ignore."""
        own = {*RunConfig.__dataclass_fields__, *UNSUPPORTED, *self.recipe_settings, *handled_elsewhere}
        flags = (item for item in fields(stock_config) if item.name not in {*own, "trust_remote_code"})
        changed = (item.name for item in flags if getattr(self, item.name) != item.default)
        return [f"--{name} is not supported by {self.recipe}" for name in changed]

    def trackers(self) -> list[str]:
        names = [self.report_to] if isinstance(self.report_to, str) else self.report_to or []
        return [name for name in names if name != "none"]

    def get_warmup_steps(self, num_training_steps: int) -> int:
        """Rounded down: warm-up starts at a rate of 0, and a run of one step would learn nothing."""
        return int(self.warmup_steps * (num_training_steps if self.warmup_steps < 1 else 1))

    def not_positive(self, *names: str) -> list[str]:
        values = {name: getattr(self, name, None) for name in names}
        return [f"--{name} must be above 0, not {v}" for name, v in values.items() if v is not None and not v > 0]

    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)  # several GPUs take several processes, never nn.DataParallel

    @property
    def batch_size(self) -> int:
        """Examples in one step, over all processes."""
        return self.per_device_train_batch_size * self.world_size

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float16 if self.fp16 else torch.float32

    @property
    def is_sharded(self) -> bool:
        launched_with_fsdp = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        return bool(self.fsdp or launched_with_fsdp or self.deepspeed_plugin)

    @property
    def placement(self) -> Placement:
        return choose_placement(self.device, self.compute_dtype, self.world_size + self.is_sharded)

    @property
    def optimizer_state_bytes(self) -> int:
        """For each trained parameter. Optimizers other than Adam's variants are not counted."""
        name = str(getattr(self.optim, "value", self.optim))
        return 0 if "adam" not in name else 2 if "bit" in name else 8

    def learning_settings(self) -> dict[str, Any]:
        """The settings that decide what is learned, apart from the budget. They identify a run."""
        values = self.to_dict()
        names = [*LEARNING_SETTINGS, *self.recipe_settings]
        return {"batch_size": self.batch_size} | {name: values[name] for name in names}
