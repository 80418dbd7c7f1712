"""A second device, on any machine: tensors that say they are on `meta`, hold real values, and mix as CUDA's do."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
aten = torch.ops.aten
# With CUDA too, these take tensors from the host after their first argument.
_TAKE_HOST_TENSORS = {aten.index, aten.index_put, aten.index_put_, aten.copy_, aten._pack_padded_sequence}
# Each makes the host wait for CUDA: it reads a value, or its result's shape depends on one.
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten._unique2, aten.masked_select, aten.equal, aten.is_nonzero}
syncs = []
"""What would have made the host wait. Tests clear it."""


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})

    def tolist(self):
        syncs.append("tolist")
        return self.held.tolist()

    def __repr__(self):
        return f"OnDevice({self.held})"


def _run(operation, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    there = [each for each in tensors if isinstance(each, OnDevice)]
    here = [each for each in tensors if not isinstance(each, OnDevice) and each.ndim]
    if there and here and not (operation.overloadpacket in _TAKE_HOST_TENSORS and tensors[0] is there[0]):
        raise RuntimeError(f"{operation} was given tensors on two devices")
    target = kwargs.get("device") or (DEVICE if there else None)
    is_masked = operation.overloadpacket is aten.index and any(each.dtype == torch.bool for each in tensors[1:])
    crosses = operation.overloadpacket is aten._to_copy and bool(there) != (target == DEVICE)
    if crosses or (there and (here or is_masked or operation.overloadpacket in _WAITING)):
        syncs.append(str(operation))
    if target == DEVICE and "device" in kwargs:
        kwargs = kwargs | {"device": torch.device("cpu")}
    held_args, held_kwargs = tree_map_only(OnDevice, lambda each: each.held, (args, kwargs))
    result = operation(*held_args, **held_kwargs)
    if operation is aten._pack_padded_sequence.default and there:  # The batch sizes stay on the host.
        return OnDevice(result[0]), result[1]
    if target != DEVICE:
        return result
    given = {id(each.held): each for each in there}
    return tree_map_only(torch.Tensor, lambda each: given[id(each)] if id(each) in given else OnDevice(each), result)


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


class _Literals(TorchFunctionMode):
    """torch skips the values of a literal that is made on `meta`."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor and isinstance(args[0], OnDevice):
            syncs.append("new_tensor")
            return OnDevice(args[0].held.new_tensor(*args[1:], **kwargs))
        if function is torch.tensor and kwargs.get("device") == DEVICE:
            syncs.append("tensor")
            return OnDevice(function(*args, **kwargs | {"device": "cpu"}))
        if function is torch.Tensor.__getitem__ and isinstance(args[0], OnDevice) and not torch.is_tensor(args[1]):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            return args[0][tuple(torch.tensor(each) if hasattr(each, "tobytes") else each for each in index)]
        return function(*args, **kwargs)


@contextmanager
def second_device():
    with _Factories(), _Literals():
        yield DEVICE
