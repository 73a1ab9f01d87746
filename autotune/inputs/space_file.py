"""Reading a space: a named one, a file, or the same content given inline."""

from pathlib import Path

from autotune.inputs.job_values import as_list
from autotune.inputs.text.document import Document
from autotune.inputs.text.files import read_yaml
from autotune.inputs.validation import with_plain_keys
from autotune.knobs.knob import AUTO, Listing
from autotune.knobs.registry import KNOBS, find_knob, parse_value
from autotune.spec.data import Config, Value
from autotune.spec.errors import BadInput, plain_word, suggest
from autotune.spec.limits import MAX_KNOB_VALUES

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
_FOLDER = _PACKAGE / "search_spaces" if (_PACKAGE / "search_spaces").is_dir() else _PACKAGE.parent / "search_spaces"


def named_spaces() -> dict[str, Path]:
    """Gives the file of each space that comes with the package."""
    return {path.stem: path for path in sorted(_FOLDER.glob("*.yaml"))}


def space_name(space: str | Config) -> str | None:
    """Gives the name of the package's space that is meant, if one is. Only its exact name wins over a file."""
    if isinstance(space, dict):
        return None
    name = plain_word(space)
    is_meant = name in named_spaces() and (name == space or not Path(space).is_file())
    return name if is_meant else None


def read_space(space: str | Config) -> Listing:
    """Reads a space by its name, its path or its content."""
    if isinstance(space, dict):
        return _listing(Document("space", space))
    named = named_spaces()
    name = space_name(space)
    path = named[name] if name else Path(space)
    if not path.exists():
        raise BadInput(f"space: '{space}' is neither a file nor a named space. {suggest(space, named)}")
    return _listing(read_yaml(path))


def _listing(document: Document) -> Listing:
    content = with_plain_keys(document.content, ["knobs"], document.place)
    for key in content:
        if key != "knobs":
            raise BadInput(
                f"{document.place(str(key))}: '{key}' is not a key of a space. Put every knob under 'knobs:'."
            )
    if not isinstance(content.get("knobs"), dict):
        raise BadInput(f"{document.name}: needs 'knobs:', and under it a list of values for each knob.")
    listing: Listing = {}
    knobs = with_plain_keys(content["knobs"], KNOBS, lambda name: document.place(f"knobs.{name}"))
    for name, given in knobs.items():
        try:
            listing[name] = _knob_values(name, given)
        except BadInput as error:
            place = document.place(f"knobs.{name}")
            raise BadInput(f"{place}: {error}") from None
    return listing


def _knob_values(name: object, given: object) -> list[Value]:
    find_knob(name)  # so that a misspelt name is refused even where its value is `auto`
    values = as_list(given)
    if not values:
        raise BadInput(f"{name}: has no values. List some, or write {AUTO}.")
    if len(values) > MAX_KNOB_VALUES:
        raise BadInput(
            f"{name}: has {len(values):,} values, which is past the limit of {MAX_KNOB_VALUES:,}. List fewer."
        )
    return [AUTO if str(value).strip().lower() == AUTO else parse_value(name, value) for value in values]
