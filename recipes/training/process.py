"""Set this process up for training: its threads, its allocator, and its place among the others."""

import logging
import os

import datasets
import torch
import transformers

from inkgpt.modeling.kernels.cpu.allocator import keep_freed_memory
from inkgpt.modeling.kernels.hardware import (
    bound_kernel_cache,
    prepare_device,
    use_all_cores,
    use_expandable_segments,
)
from inkgpt.recipes.training.arguments import RunConfig

logger = logging.getLogger(__name__)


def prepare_process(args: RunConfig) -> None:
    require_one_group(args)
    prepare_device(args.device)
    use_expandable_segments(args.device)
    threads = use_all_cores()
    if args.device.type == "cpu":
        bound_kernel_cache()  # shapes change with every batch, so old kernels only pin holes in the heap
        keep_freed_memory()
    transformers.logging.disable_progress_bar()  # loading and saving; training has its own
    if args.disable_tqdm or args.process_index:
        datasets.disable_progress_bars()
    precision = str(args.compute_dtype).removeprefix("torch.")
    logger.info(
        "Device: %s. Precision: %s, on float32 weights. Processes: %d. Threads each: %d.",
        *(args.device.type, precision, args.world_size, threads),
    )
    if args.device.type == "cuda" and args.world_size == 1 and (count := torch.cuda.device_count()) > 1:
        logger.info(
            "This run uses 1 of %d GPUs. To use all: accelerate launch --multi_gpu --num_processes %d "
            "-m inkgpt.recipes.%s, with the same flags.",
            *(count, count, args.recipe),
        )


def require_one_group(args: RunConfig) -> None:
    """Some launches start one lone process where several were asked for, and each machine would train a copy."""
    started = int(os.environ.get("WORLD_SIZE", "1"))
    lone_launcher = "ACCELERATE_USE_CPU" in os.environ and "MASTER_ADDR" in os.environ and args.world_size == 1
    if lone_launcher or started > args.world_size:
        raise ValueError(
            "several processes were asked for, but this one was started alone and would not share its gradients. "
            "Give `accelerate launch` the flag --multi_gpu (on CPUs too, in place of --cpu), or use torchrun."
        )
