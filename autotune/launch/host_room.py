"""Says how much more host memory the ranks may take before the kernel, or Ray, kills something."""

from collections.abc import Mapping

from autotune.worker.host import container_memory, host_memory

_MIN_FREE_SHARE = 0.03  # of the host's memory: below it, the kernel is about to kill something
_RAYS_THRESHOLD = 0.95  # the share of memory in use at which Ray's monitor kills, unless it was told another
_MARGIN_BELOW_RAYS = 0.02  # as a share of the memory; we look five times as often as Ray does


def is_nearly_full(ray_settings: Mapping[str, str]) -> bool:
    """Tells whether the ranks must be stopped now. `ray_settings` are the variables that Ray was started with."""
    memory = host_memory()
    return memory.available < _MIN_FREE_SHARE * memory.total or room_under_rays_monitor(ray_settings) <= 0


def room_under_rays_monitor(ray_settings: Mapping[str, str]) -> int:
    """Gives the bytes that may be taken before we must forestall Ray, which would kill the ranks' whole actor."""
    memory = container_memory()
    if ray_settings.get("RAY_memory_monitor_refresh_ms") == "0":
        return memory.available
    threshold = float(ray_settings.get("RAY_memory_usage_threshold", _RAYS_THRESHOLD))
    kept_free = (1 - threshold) * memory.total
    min_free = int(ray_settings.get("RAY_min_memory_free_bytes", -1))
    if min_free >= 0:  # Ray goes by whichever of the two allows more
        kept_free = min(kept_free, min_free)
    return int(memory.available - kept_free - _MARGIN_BELOW_RAYS * memory.total)
