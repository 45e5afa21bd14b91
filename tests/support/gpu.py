"""tests/gpu runs on CUDA where there is one, and is otherwise rehearsed on the CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from inkgpt.modeling.kernels import attention, hardware, runtime
from inkgpt.modeling.kernels.cuda import graphs as cuda_graphs
from inkgpt.modeling.kernels.placement import Placement

HAS_CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_CUDA else torch.device("cpu")
KERNEL_DTYPE = torch.bfloat16 if HAS_CUDA else torch.float16  # Triton's interpreter has no bfloat16 arithmetic


def assert_relative_error(actual, expected, tolerance):
    error = (actual.double() - expected.double()).norm() / expected.double().norm()
    assert error <= tolerance


class OperatorRecorder(TorchDispatchMode):
    """Like a CUDA graph, it replays operators on the same memory, and cannot hold a read by the host."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            raise RuntimeError("called a synchronizing CUDA operation")
        outputs = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, outputs))
        return outputs

    @torch.no_grad()
    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, outputs in self.calls:
                for old, new in zip(tree_leaves(outputs), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)


class SimulatedGraphPool:
    def __init__(self, device):
        pass

    def start_new_pool(self):
        pass

    def warm_up(self, function):
        self.capture(function)

    def capture(self, function):
        with OperatorRecorder() as recorder:
            outputs = function()
        return recorder.replay, outputs


def simulate_decode_graphs(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "GraphPool", SimulatedGraphPool)
    monkeypatch.setattr("inkgpt.modeling.inference.batching.GRAPHED_DEVICES", ("cpu",))
    monkeypatch.setattr("inkgpt.modeling.kernels.cpu.onednn.supports", lambda _: False)


def simulate_cuda(monkeypatch):
    """Make the CPU take CUDA's path: 16-bit copies, Triton kernels and graphs. bfloat16 becomes float16."""

    def choose_placement(device, dtype, process_count):
        return Placement(device, KERNEL_DTYPE, KERNEL_DTYPE) if dtype == torch.bfloat16 else Placement(device, dtype)

    monkeypatch.setattr("inkgpt.recipes.training.arguments.choose_placement", choose_placement)
    monkeypatch.setattr(
        "accelerate.accelerator.get_mixed_precision_context_manager", lambda *_: torch.autocast("cpu", KERNEL_DTYPE)
    )
    monkeypatch.setattr(hardware, "has_triton", lambda _: True)
    monkeypatch.setattr(attention, "TRITON_DTYPES", (KERNEL_DTYPE,))
    simulate_decode_graphs(monkeypatch)
    monkeypatch.setitem(runtime.MIN_WORK_TO_COMPILE, "cpu", runtime.MIN_WORK_TO_COMPILE["cuda"])


def reward_length(completion_ids, **_):
    return [float(sum(ids) % 7 + len(ids)) for ids in completion_ids]
