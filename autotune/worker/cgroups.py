"""Finds the control groups that limit this process, in both versions of cgroups.

A container's limit stands at the top of what it can see. Slurm's and systemd's stand somewhere in the middle, and a
process is held to every limit on the way up.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

PROC = Path("/proc")


class _Mount(NamedTuple):
    """A hierarchy of cgroups, or a part of it, is shown in a folder."""

    controllers: list[str]  # [""] for version 2, as /proc/self/cgroup names it
    root: PurePosixPath  # the cgroup that the folder stands for
    folder: Path


@functools.cache
def cgroup_folders(controller: str, proc: Path = PROC) -> list[Path]:
    """Gives the folder of this process's cgroup for a controller such as `memory`, and then its ancestors'."""
    with contextlib.suppress(OSError):  # the system has no cgroups
        own_cgroups = _own_cgroups(proc)
        name = controller if controller in own_cgroups else ""  # version 2 has whatever version 1 does not
        for mount in _mounts(proc):
            if name in own_cgroups and name in mount.controllers:
                return _up_to_the_mount(own_cgroups[name], mount)
    return []


def read_counters(path: Path) -> dict[str, int]:
    """Reads one of the kernel's files of names and numbers, such as memory.stat. Sizes are given in bytes."""
    counters = {}
    for line in path.read_text(errors="replace").splitlines():
        words = line.split()
        if len(words) > 1 and words[1].isdecimal():
            unit = 1024 if words[-1] == "kB" else 1
            counters[words[0].removesuffix(":")] = int(words[1]) * unit
    return counters


def _own_cgroups(proc: Path) -> dict[str, PurePosixPath]:
    cgroups: dict[str, PurePosixPath] = {}
    for line in (proc / "self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        cgroups |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    return cgroups


def _mounts(proc: Path) -> Iterator[_Mount]:
    """Gives the newest mount first, since it hides an older one in the same place."""
    for line in reversed((proc / "self/mountinfo").read_text(errors="replace").splitlines()):
        place, _, file_system = line.partition(" - ")
        root, folder = place.split()[3:5]
        kind, *_, options = file_system.split()
        if kind == "cgroup2":
            yield _Mount([""], PurePosixPath(root), Path(folder))
        elif kind == "cgroup":
            yield _Mount(options.split(","), PurePosixPath(root), Path(folder))


def _up_to_the_mount(cgroup: PurePosixPath, mount: _Mount) -> list[Path]:
    if not cgroup.is_relative_to(mount.root) or ".." in cgroup.parts:  # a container may name it as its host does
        return [mount.folder]
    inside = cgroup.relative_to(mount.root)
    return [mount.folder / path for path in (inside, *inside.parents)]
