"""A fake GPU for any machine. Its tensors claim to be on `meta`, hold real values, and obey CUDA's rules on mixing."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
aten = torch.ops.aten
# On CUDA too, these operations accept CPU tensors after their first argument.
_ACCEPT_CPU_ARGUMENTS = {aten.index, aten.index_put, aten.index_put_, aten.copy_, aten._pack_padded_sequence}
# These operations make the host wait for CUDA, because they read a value, or their result's shape depends on one.
_SYNCING = {aten._local_scalar_dense, aten.nonzero, aten._unique2, aten.masked_select, aten.equal, aten.is_nonzero}
syncs = []
"""The names of the calls that would have made the host wait for a GPU. Tests clear this list."""


class OnDevice(torch.Tensor):
    """A tensor on the fake device, which wraps a CPU tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cpu_tensor):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            cpu_tensor.shape,
            device=DEVICE,
            strides=cpu_tensor.stride(),
            storage_offset=cpu_tensor.storage_offset(),
            dtype=cpu_tensor.dtype,
        )
        tensor.cpu_tensor = cpu_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})

    def tolist(self):
        syncs.append("tolist")
        return self.cpu_tensor.tolist()

    def __repr__(self):
        return f"OnDevice({self.cpu_tensor})"


def _dispatch(operation, args, kwargs):
    """Runs an operation on the wrapped CPU tensors, after checking its devices and recording any sync."""
    kind = operation.overloadpacket
    args = tree_map_only(torch.Tensor, _adopt_empty_literal, args)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    on_device = [tensor for tensor in tensors if isinstance(tensor, OnDevice)]
    on_cpu = [tensor for tensor in tensors if not isinstance(tensor, OnDevice) and tensor.ndim]  # Scalars may mix.
    if on_device and on_cpu:
        may_mix_devices = kind in _ACCEPT_CPU_ARGUMENTS and isinstance(tensors[0], OnDevice)
        if not may_mix_devices:
            raise RuntimeError(f"{operation} was given tensors on two devices")

    result_device = kwargs.get("device")
    if on_device and not result_device:
        result_device = DEVICE

    indexes_by_mask = kind is aten.index and any(tensor.dtype == torch.bool for tensor in tensors[1:])
    changes_device = kind is aten._to_copy and bool(on_device) != (result_device == DEVICE)
    if changes_device or (on_device and (on_cpu or indexes_by_mask or kind in _SYNCING)):
        syncs.append(str(operation))

    if result_device == DEVICE and "device" in kwargs:
        kwargs = kwargs | {"device": torch.device("cpu")}
    cpu_args, cpu_kwargs = tree_map_only(OnDevice, lambda tensor: tensor.cpu_tensor, (args, kwargs))
    result = operation(*cpu_args, **cpu_kwargs)
    if operation is aten._pack_padded_sequence.default and on_device:  # The batch sizes stay on the host.
        return OnDevice(result[0]), result[1]
    if result_device != DEVICE:
        return result
    return _wrap_result(result, on_device)


def _adopt_empty_literal(tensor):
    """Wraps a `torch.tensor([], device=DEVICE)` that was made in a backward pass, where `_LiteralMode` is off."""
    if tensor.device == DEVICE and not isinstance(tensor, OnDevice) and tensor.numel() == 0:
        return OnDevice(torch.empty(tensor.shape, dtype=tensor.dtype))
    return tensor


def _wrap_result(result, device_arguments):
    """Moves a result's tensors to the fake device. An in-place operation gets back the wrapper that it was given."""
    wrappers = {id(tensor.cpu_tensor): tensor for tensor in device_arguments}

    def wrap(tensor):
        return wrappers[id(tensor)] if id(tensor) in wrappers else OnDevice(tensor)

    return tree_map_only(torch.Tensor, wrap, result)


class _FactoryMode(TorchDispatchMode):
    """Catches the operations that have no `OnDevice` argument, such as `torch.zeros(..., device=DEVICE)`."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})


class _LiteralMode(TorchFunctionMode):
    """Catches the calls that make a tensor from Python or numpy values, since on `meta` torch drops those values."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor and isinstance(args[0], OnDevice):
            syncs.append("new_tensor")
            return OnDevice(args[0].cpu_tensor.new_tensor(*args[1:], **kwargs))
        if function is torch.tensor and kwargs.get("device") == DEVICE:
            syncs.append("tensor")
            return OnDevice(function(*args, **kwargs | {"device": "cpu"}))
        if function is torch.Tensor.__getitem__ and isinstance(args[0], OnDevice) and not torch.is_tensor(args[1]):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            return args[0][tuple(_numpy_to_tensor(index) for index in indices)]
        return function(*args, **kwargs)


def _numpy_to_tensor(index):
    return torch.tensor(index) if hasattr(index, "tobytes") else index


@contextmanager
def second_device():
    """Yields the fake device, which works only within the block."""
    with _FactoryMode(), _LiteralMode():
        yield DEVICE
