"""Lets a tensor on the wrong device fail on a CPU: `cpu:0` plays the GPU, and `cpu` the host.

A tag on each storage says where it lies. Code that branches on `is_cuda` is not covered.
"""

import traceback
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ds_gradfix.utils.shadow import shadowed

GPU, HOST = torch.device("cpu:0"), torch.device("cpu")
_FACTORIES = ("tensor", "as_tensor", "zeros", "ones", "empty", "full", "arange", "eye")
_FACTORIES += ("zeros_like", "empty_like", "full_like")
_MAY_MIX = {"copy_", "_to_copy", "index", "index_put", "index_put_", "_index_put_impl_", "set_", "_foreach_copy_"}


class WrongDevice(RuntimeError):
    pass


def _storage(tensor):
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def on_gpu(tensor):
    return getattr(_storage(tensor), "on_gpu", False)


def _place(result, gpu):
    for tensor in filter(torch.is_tensor, tree_leaves(result)):
        _storage(tensor).on_gpu = gpu
    return result


def _is_gpu(device):
    return isinstance(device, int) or torch.device(device).index is not None


class _Kernels(TorchDispatchMode):
    """Refuses operands on different devices, and puts each result where its operands lie."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        with torch._C.DisableTorchFunction():
            tensors = list(filter(torch.is_tensor, tree_leaves((args, kwargs))))
            on_host = [each for each in tensors if not on_gpu(each) and each.numel()]
            gpu = any(map(on_gpu, tensors))
            if operator.namespace == "c10d":
                if on_host and name != "barrier" and not _for_objects():
                    raise WrongDevice(f"{name} was given a tensor on the host")
            elif gpu and name not in _MAY_MIX:
                # A number on the host may be read, but not written or joined to others.
                written = operator._schema.is_mutable and any(each is args[0] for each in on_host)
                if written or any(each.dim() or name in ("stack", "cat") for each in on_host):
                    raise WrongDevice(f"{name} was given tensors on the GPU and on the host")
            result = operator(*args, **kwargs)
            if not any(each.alias_info for each in operator._schema.returns) and operator.namespace != "c10d":
                asked = kwargs.get("device")  # zeros_like and the like pass on the real device, which is the host.
                _place(result, gpu or (asked is not None and _is_gpu(asked)))
        return result


def _for_objects():
    """PyTorch itself chooses the device for pickled objects."""
    return any("object" in frame.f_code.co_name for frame, _ in traceback.walk_stack(None))


def _moved(tensor, device, dtype=None, copy=False):
    gpu = on_gpu(tensor) if device is None else _is_gpu(device)
    result = torch._C.TensorBase.to(tensor, dtype or tensor.dtype, copy=copy or gpu != on_gpu(tensor))
    return _place(result, gpu)


def _to(tensor, *args, copy=False, **kwargs):
    if args and torch.is_tensor(args[0]):
        return _moved(tensor, GPU if on_gpu(args[0]) else HOST, args[0].dtype, copy)
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    return _moved(tensor, device, dtype, copy)


def _factory(original):
    def make(*args, **kwargs):
        result = original(*args, **kwargs)
        return result if kwargs.get("device") is None else _moved(result, kwargs["device"])

    return make


@contextmanager
def pretend_gpu():
    """Use it in a fresh rank, because its changes to torch last as long as the process."""
    from deepspeed.accelerator import get_accelerator

    torch.Tensor.device = property(lambda tensor: GPU if on_gpu(tensor) else HOST)
    torch.Tensor.is_cpu = property(lambda tensor: not on_gpu(tensor))
    torch.Tensor.to, torch.Tensor.cpu = _to, lambda tensor: _moved(tensor, HOST)
    for name in _FACTORIES:
        setattr(torch, name, _factory(getattr(torch, name)))
    one_hot = torch.nn.functional.one_hot  # It asks for its input's device in C++.
    torch.nn.functional.one_hot = lambda x, *args, **kwargs: _place(one_hot(x.cpu(), *args, **kwargs), on_gpu(x))
    accelerator = get_accelerator()
    for name, dtype in {"Float": torch.float32, "Byte": torch.uint8, "Int": torch.int32, "Long": torch.int64}.items():
        make = lambda values, dtype=dtype: torch.tensor(values, dtype=dtype, device=GPU)  # noqa: E731
        setattr(type(accelerator), f"{name}Tensor", staticmethod(make))
    names = {
        "current_device_name": lambda: "cpu:0",
        "current_device": lambda: "cpu:0",
        "device_name": lambda index=None: "cpu:0",
        "on_accelerator": on_gpu,
    }
    with shadowed(accelerator, **names), _Kernels():
        yield
