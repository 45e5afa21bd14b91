"""The peak of the bytes that live tensors hold."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveTensorBytes(TorchDispatchMode):
    """Counts the `existing` tensors, and every tensor that an operator returns inside the block."""

    def __init__(self, existing=()):
        super().__init__()
        self.sizes, self.current, self.peak = {}, 0, 0
        self.track(existing)

    def track(self, tensors):
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                if id(storage) not in self.sizes:
                    self.sizes[id(storage)] = storage.nbytes()
                    self.current += storage.nbytes()
                    weakref.finalize(storage, self.release, id(storage))
            elif isinstance(tensor, torch.Tensor) and tensor.is_mkldnn:
                self.sizes[id(tensor)] = tensor.numel() * tensor.itemsize
                self.current += self.sizes[id(tensor)]
                weakref.finalize(tensor, self.release, id(tensor))
        self.peak = max(self.peak, self.current)

    def release(self, key):
        self.current -= self.sizes.pop(key)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        outputs = operator(*args, **kwargs or {})
        self.track(tree_leaves(outputs))
        return outputs
