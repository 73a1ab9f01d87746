"""The classes of its own that a model's config names in `auto_map`."""

import re
from typing import NamedTuple

AUTO_CONFIG = "AutoConfig"
_REFERENCE = re.compile(r"(?:(?P<repository>.{1,200})--)?(?P<module>[\w-][\w/-]{0,200})\.(?P<name>\w{1,200})")


class CodeReference(NamedTuple):
    """One class, written as "module.Class", or as "repository--module.Class" where its code is elsewhere."""

    repository: str | None
    module: str
    name: str


def code_references(auto_map: object) -> dict[str, CodeReference]:
    """Gives the config's and the models' classes by their auto class. Tokenizers and processors are never loaded."""
    if not isinstance(auto_map, dict):
        return {}
    references = {}
    for auto_class, text in auto_map.items():
        match = _REFERENCE.fullmatch(str(text))
        if match and str(auto_class).startswith((AUTO_CONFIG, "AutoModel")):
            references[auto_class] = CodeReference(*match.groups())
    return references
