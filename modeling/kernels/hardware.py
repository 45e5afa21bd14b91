"""The device: which one, its precision, memory and threads, and transfers that do not synchronize with it."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor


def pick_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def pick_dtype(device: torch.device) -> torch.dtype:
    """The 16-bit dtype that the hardware multiplies natively, or float32. Emulated, they are slower than float32."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    has_bf16 = device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    return torch.bfloat16 if has_bf16 else torch.float32


def is_laptop_class(device: torch.device) -> bool:
    """Runs on such a device are short, and learn most from many small steps."""
    return device.type in ("cpu", "mps")


def get_compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a matmul would take `x`."""
    device_type = x.device.type
    is_autocast = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_autocast else x.dtype


def prepare_device(device: torch.device) -> None:
    check_device_support(device)
    if device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for every new shape, and each length is one


def seed_generators(device: torch.device, seed: int) -> None:
    """`torch.manual_seed` also queues a call for each backend that is not in use, which is much of a small step."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def check_device_support(device: torch.device) -> None:
    """A torch build that is too new for a GPU fails at its first kernel, with an error that names neither."""
    if device.type != "cuda" or torch.version.hip:
        return
    major, minor = torch.cuda.get_device_capability(device)
    oldest = min((int(arch.partition("_")[2].rstrip("af")) for arch in torch.cuda.get_arch_list()), default=0)
    if 10 * major + minor < oldest:
        raise ValueError(
            f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(device)} (compute capability "
            f"{major}.{minor}; the oldest in this build is {oldest / 10}). Install a build for an older CUDA version, "
            "such as 12.6, from pytorch.org, or set CUDA_VISIBLE_DEVICES= to use the CPU."
        )


def has_triton(device: torch.device) -> bool:
    """Triton uses tensor cores from compute capability 8.0, and torch does not install it on Windows."""
    is_recent = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return is_recent and importlib.util.find_spec("triton") is not None


def use_expandable_segments(device: torch.device) -> None:
    """Packed batches differ in size, which fragments fixed segments, in a CUDA graph's memory pool most of all."""
    is_configured = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys()
    if device.type == "cuda" and sys.platform == "linux" and not (is_configured or torch.version.hip):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def use_all_cores() -> int:
    """Give this process its share of the physical cores, and return the number of threads.

    `accelerate launch` and `torchrun` set OMP_NUM_THREADS=1 unasked, so under them that value means nothing.
    """
    asked = os.environ.get("OMP_NUM_THREADS")
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ or "LOCAL_WORLD_SIZE" in os.environ
    if asked == "1" and launched:
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
        torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))
    return torch.get_num_threads()


def bound_kernel_cache() -> None:
    """oneDNN keeps a kernel for each shape, and each length of prompt is one. Call this before the first product."""
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "16")


def free_memory(device: torch.device) -> int:
    """Bytes that this process can still take on `device`."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        limit = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
        return min(limit, free + torch.cuda.memory_reserved(device)) - torch.cuda.memory_allocated(device)
    return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def get_peak_memory(device: torch.device) -> int:
    """The most bytes that tensors have held on a CUDA device; elsewhere, the process's resident memory."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def copy_to_device(values: np.ndarray | Sequence[Any] | Tensor, device: torch.device) -> Tensor:
    """From pinned memory on CUDA: a copy from pageable memory waits for all queued kernels."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class HostCopy:
    """A tensor's values on their way to the host. Only `read` waits for the device."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach().to("cpu", non_blocking=tensor.is_cuda)
        self.event = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    @property
    def is_ready(self) -> bool:
        return self.event is None or self.event.query()

    def read(self) -> Any:
        if self.event is not None:
            self.event.synchronize()
        return self.tensor.tolist()
