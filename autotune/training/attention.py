"""Which attention kernel really ran. Asked for sdpa, torch picks one by the mask, the precision and the device."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from autotune.spec.data import Config

_KERNELS = {
    "aten::_scaled_dot_product_flash_attention": "flash (torch)",
    "aten::_scaled_dot_product_flash_attention_for_cpu": "flash (torch, CPU)",
    "aten::_scaled_dot_product_efficient_attention": "memory-efficient",
    "aten::_scaled_dot_product_cudnn_attention": "cuDNN",
    "aten::_safe_softmax": "math (unfused)",
}


class _Listener(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(op.name().partition(".")[0])
        return op(*args, **(kwargs or {}))


def note_attention_kernel(engine: Any, live: Config) -> None:
    """Listens to the engine's first forward pass, and adds `attention_kernel` to `live`."""
    forward, is_first = engine.forward, True

    def listened_to(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_first
        if not is_first:
            return forward(*args, **kwargs)
        is_first = False
        with _Listener() as listener:
            result = forward(*args, **kwargs)
        kernels = {_KERNELS[name] for name in listener.names if name in _KERNELS}
        kernels |= {"flash (flash-attn)" for name in listener.names if "flash_attn" in name}
        live["attention_kernel"] = " and ".join(sorted(kernels)) or ("eager (unfused)" if "attention" in live else None)
        return result

    engine.forward = listened_to
