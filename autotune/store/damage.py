"""Reading past a damaged file, and moving it out of the way without losing it."""

import itertools
import os
from pathlib import Path

from autotune.store.soundness import is_sound
from autotune.store.stored import Damaged, Stored, read_if_stored


def read_if_sound(path: Path, kind: type[Stored]) -> Stored | None:
    """Reads a stored file, or gives None if it is missing or damaged."""
    try:
        stored = read_if_stored(path, kind)
    except Damaged:
        return None
    return stored if is_sound(stored) else None


def set_aside(path: Path, folder: Path) -> str:
    """Moves something in a folder of ours to that folder's damaged/, and gives a sentence that says so."""
    name = path.relative_to(folder)
    first = folder / "damaged" / "-".join(name.parts)
    later = (first.with_name(f"{first.name}.{number}") for number in itertools.count(2))
    place = next(place for place in itertools.chain([first], later) if not os.path.lexists(place))
    place.parent.mkdir(exist_ok=True)
    path.rename(place)
    return f"{name} was damaged, and is kept as {place}."


def make_way(folder: Path, *names: str) -> list[str]:
    """Sets aside a directory that has the name of a file to be written. Gives a sentence for each."""
    return [set_aside(folder / name, folder) for name in names if (folder / name).is_dir()]
