"""Reading a space: a named one, a file, or the same content given inline."""

from pathlib import Path

from autotune.spec.data import Config, Value
from autotune.spec.document import Document
from autotune.spec.errors import BadInput, suggest
from autotune.spec.files import read_yaml
from autotune.spec.knobs import find_knob, parse_value

AUTO = "auto"
Listing = dict[str, list[Value]]  # per knob: its values, where AUTO stands for those that suit the job

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
_FOLDER = _PACKAGE / "search_spaces" if (_PACKAGE / "search_spaces").is_dir() else _PACKAGE.parent / "search_spaces"


def named_spaces() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("*.yaml"))}


def read_space(space: str | Config) -> Listing:
    if isinstance(space, dict):
        return _listing(Document("space", space))
    named = named_spaces()
    path = named.get(space, Path(space))
    if not path.exists():
        raise BadInput(f"space: '{space}' is neither a file nor a named space. {suggest(space, named)}")
    return _listing(read_yaml(path))


def _listing(document: Document) -> Listing:
    content = document.content
    for key in content:
        if key != "knobs":
            raise BadInput(
                f"{document.place(str(key))}: '{key}' is not a key of a space. Put every knob under 'knobs:'."
            )
    if not isinstance(content.get("knobs"), dict):
        raise BadInput(f"{document.name}: needs 'knobs:', and under it a list of values for each knob.")
    listing: Listing = {}
    for name, given in content["knobs"].items():
        values = list(given) if isinstance(given, list | tuple) else [given]
        try:
            find_knob(name)
            if not values:
                raise BadInput(f"{name}: has no values. List some, or write {AUTO}.")
            listing[name] = [
                AUTO if str(value).strip().lower() == AUTO else parse_value(name, value) for value in values
            ]
        except BadInput as error:
            raise BadInput(f"{document.place(f'knobs.{name}')}: {error}") from None
    return listing
