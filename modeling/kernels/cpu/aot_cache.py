"""Programs compiled for the CPU and kept on disk. Torch has only private names for this, which tests pin."""

import functools
import hashlib
import logging
import os
import signal
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

Kernel = Callable[[list[Tensor]], list[Tensor]]  # it checks nothing about its inputs


def kernel_path(name: str, *facts: Any) -> Path:
    """`facts` are all that the compiled code depends on, apart from this file, torch and the processor."""
    machine = (torch.__version__, torch.get_num_threads(), sorted(torch.cpu.get_capabilities().items()))
    digest = hashlib.sha256(repr((facts, Path(__file__).read_bytes(), machine)).encode()).hexdigest()
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "inkgpt"
    return Path(os.environ.get("INKGPT_CACHE") or default) / f"{name}-{digest[:24]}.pt2"


@functools.cache
def announce(folder: Path) -> None:
    logger.info(
        "Compiling for this processor, which can take a minute or so. Later runs will find the result in %s.", folder
    )


def obtain_kernel(path: Path, export: Callable[[], torch.export.ExportedProgram]) -> Kernel | None:
    """From the disk, or else compiled and put there. None, with a warning, where that cannot be done."""
    try:
        if path.exists():
            try:
                return load_kernel(path)
            except RuntimeError:
                path.unlink()  # damaged
        announce(path.parent)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch, warnings.catch_warnings(action="ignore"):
            draft = Path(scratch) / path.name
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                torch.autocast("cpu", enabled=False),
                shielded_children(),
            ):
                compile_kernel(export(), draft)
            draft.replace(path)  # other processes see the whole file or none
        return load_kernel(path)
    except (RuntimeError, OSError) as error:  # most often, there is no C++ compiler
        logger.warning("going on without compiled code, which is slower: %s", str(error).strip().partition("\n")[0])
        return None


@contextmanager
def shielded_children() -> Iterator[None]:
    """Ctrl-C also reaches the C++ compiler, whose death would be taken for its absence. Children inherit this mask."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def compile_kernel(program: torch.export.ExportedProgram, path: Path) -> None:
    from torch._inductor import aoti_compile_and_package, ir, lowering, mkldnn_ir

    def call_onednn(*arguments: Any) -> Any:
        """What the compiler emits for this product anyway, without its demand that the weight be a constant."""
        return ir.TensorBox.create(mkldnn_ir.LinearUnary.create(*arguments))

    options = {
        "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-add
        "pattern_matcher": False,  # its fusions of oneDNN calls make the same demand
        "assert_indirect_indexing": False,  # the checks would sit in the innermost loops of attention
    }
    with patch.dict(lowering.lowerings, {torch.ops.mkldnn._linear_pointwise.default: call_onednn}):
        aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)


def load_kernel(path: Path) -> Kernel:
    """Takes milliseconds and needs no compiler, whereas `aoti_load_package` first probes the CPU with one."""
    model_name, single_caller, runners, device_index = "model", True, 1, -1
    return torch._C._aoti.AOTIModelPackageLoader(str(path), model_name, single_caller, runners, device_index).run
