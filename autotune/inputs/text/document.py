"""What a file holds, and where in the file each key stands."""

from dataclasses import dataclass, field

from autotune.spec.data import Config
from autotune.spec.errors import plain_word


@dataclass(frozen=True)
class Document:
    """The keys and values of a user's file, with the line of each key."""

    name: str
    content: Config
    places: dict[str, str] = field(default_factory=dict)  # by dotted key: "FILE, line N"

    def place(self, key: str) -> str:
        """Gives the place of the key in any spelling, else of the nearest section around it, else the file's name."""
        if key in self.places:
            return self.places[key]
        places = {plain_word(typed): place for typed, place in self.places.items()}
        key = plain_word(key)
        while key and key not in places:
            key = key.rpartition(".")[0]
        return places.get(key, self.name)

    def about(self, key: str, text: str) -> str:
        """Words a message about a key, with its place first."""
        return f"{self.place(key)}: {key}: {text}"
