"""Tensors with a shape and no data, on the CPU and on a device of our own that stands for a GPU.

torch's `meta` device will not do: DeepSpeed and transformers give it meanings of their own,
autocast rejects it, and it cannot tell host from device.
"""

import functools
import itertools
import mmap
import resource
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch.utils import backend_registration

aten = torch.ops.aten
NAME = "dry"
CPU = torch.device("cpu")
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# The views for which torch has no generic kernel. The CPU's kernels never touch the data.
BASIC_VIEWS = (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.set_.source_Storage_storage_offset,
    aten.set_.source_Tensor,
)


def _address_space_to_map() -> int:
    """Under `ulimit -v` a large storage ends outside of it, which matters only to code that reads past the mode."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return 1 << 40
    return min(1 << 40, 1 << (limit // 16).bit_length())  # a power of two, and at most an eighth of the limit


# Storages without data point into address space that reads as zeros, and costs no memory.
_ADDRESS_SPACE = _address_space_to_map()  # storages start in its first half, so that the largest still ends inside
_ADDRESS_STEP = 4096 * 61 + 64  # an odd multiple of 64, so addresses are aligned and take very long to repeat
_zeros = mmap.mmap(-1, _ADDRESS_SPACE, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
_start = numpy.frombuffer(_zeros, numpy.uint8).ctypes.data
_numbers = itertools.count()
_libraries: list[torch.library.Library] = []  # a registration lasts as long as its library object


def storage_without_data(size: int, device: torch.device) -> torch.UntypedStorage:
    """Makes a storage that costs no memory. Each gets an address of its own, because DeepSpeed compares them."""
    address = _start + next(_numbers) * _ADDRESS_STEP % (_ADDRESS_SPACE // 2)
    return storage_at(address, size, device)


def storage_at(address: int, size: int, device: torch.device) -> torch.UntypedStorage:
    """Makes a storage that points at memory which it does not own."""
    # torch declares a protocol as the result, but gives an `UntypedStorage`.
    return torch._C._construct_storage_from_data_pointer(address, device, size)  # type: ignore[return-value]


def tensor_on(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int | torch.SymInt = 0,
) -> torch.Tensor:
    """Makes a tensor that views a storage, on the storage's device."""
    if storage.device == CPU:
        return torch.empty(0, dtype=dtype, device=CPU).set_(storage, offset, shape, strides)
    blank = torch._C._acc.create_empty_tensor((0,), dtype)
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, blank, storage, offset, shape, strides)


def new_work() -> Any:
    """Makes the handle of a collective. Only the fake process group makes one in every torch."""
    return torch.distributed.distributed_c10d._get_default_group().allreduce([torch.empty(0, device=CPU)])


@functools.cache
def finished_work() -> Any:
    """Gives what a collective returns once it is done."""
    return new_work().boxed()


def _device_module() -> Any:
    """Makes `torch.dry`, the module that torch expects a device to have. An older torch lacks its base class."""

    class Module(backend_registration._DummyBackendModule):
        _initialized = False  # so that checkpointing saves no random state, which takes no device memory anyway

        def get_amp_supported_dtype(self) -> list[torch.dtype]:
            return [torch.float16, torch.bfloat16]

    return Module()


def register_device(run: Callable[..., Any]) -> torch.device:
    """Adds the dry device to torch. `run` is the dispatch mode's function, for the few calls made with modes off."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _device_module())
    torch.autograd.set_multithreading_enabled(False)
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for view in BASIC_VIEWS:
        library.impl(view, lambda *args, op=view: op.redispatch(CPU_KERNEL, *args), "PrivateUse1")
    # `torch.tensor` makes its result, and reads the tensors in its list, with modes off.
    for plain in (aten.empty.memory_format, aten.empty_strided.default, aten._local_scalar_dense.default):
        library.impl(plain, lambda *args, op=plain, **kwargs: run(op, args, kwargs), "PrivateUse1")
    library.impl(
        "_copy_from", lambda source, target, _=False: run(aten.copy_.default, (target, source), {}), "PrivateUse1"
    )
    # Offload assigns host tensors to the `.data` of device tensors.
    library.impl("_has_compatible_shallow_copy_type", lambda a, b: True, "CompositeImplicitAutograd")
    return torch.device(NAME, 0)
