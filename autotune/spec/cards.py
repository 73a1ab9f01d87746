"""The GPUs that `--gpu` knows. docs/dry-runs.md names the sources."""

import re
from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError

from autotune.spec.data import Data
from autotune.spec.errors import BadInput, suggest
from autotune.spec.facts import Hardware
from autotune.spec.units import GIB, parse_size

Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Card(Data):
    model_config = ConfigDict(extra="forbid")

    name: str = "custom GPU"
    memory: int  # bytes that programs can use
    tflops: Rate  # dense, in bf16 or fp16
    fp32_tflops: Rate | None = None  # without TF32, which torch leaves off
    memory_gb_per_s: Rate
    link_gb_per_s: Rate = 32  # to the node's other GPUs, one way
    host_gb_per_s: Rate = 32
    network_gb_per_s: Rate = 25  # per GPU, between nodes
    per_node: int = Field(8, ge=1)
    capability: Rate = 8.0  # CUDA compute capability

    def hardware(self) -> Hardware:
        """A machine with this card and all optional software."""
        is_ampere_or_later = self.capability >= 8
        return Hardware(
            device="cuda",
            name=self.name,
            precisions=["bf16", "fp16", "fp32"] if is_ampere_or_later else ["fp16", "fp32"],
            free_bytes=None,
            host_free_bytes=None,
            can_build_device_ops=True,
            can_build_host_ops=True,
            has_async_io=True,
            has_flash_attention=is_ampere_or_later,
            capability=self.capability,
        )


class _DescribedCard(Card):
    memory: Annotated[int, BeforeValidator(parse_size)]


_COLUMNS = ("tflops", "fp32_tflops", "memory_gb_per_s", "link_gb_per_s", "host_gb_per_s", "capability")
_ROWS = {  # usable GiB, then the columns above
    "B200": (178, 2250, 80, 8000, 900, 64, 10.0),
    "H200": (139, 989, 67, 4800, 450, 64, 9.0),
    "H100-80GB": (79, 989, 67, 3350, 450, 64, 9.0),
    "H100-PCIe": (79, 756, 51, 2000, 64, 64, 9.0),
    "A100-80GB": (79, 312, 19.5, 2039, 300, 32, 8.0),
    "A100-40GB": (39.3, 312, 19.5, 1555, 300, 32, 8.0),
    "L40S": (44.3, 362, 91.6, 864, 32, 32, 8.9),
    "A40": (44.3, 149.7, 37.4, 696, 32, 32, 8.6),
    "RTX-A6000": (47.4, 154.8, 38.7, 768, 32, 32, 8.6),
    "A10": (22, 125, 31.2, 600, 32, 32, 8.6),
    "L4": (22, 121, 30.3, 300, 32, 32, 8.9),
    "V100-32GB": (31.7, 125, 15.7, 900, 150, 16, 7.0),
    "V100-16GB": (15.7, 125, 15.7, 900, 150, 16, 7.0),
    "T4": (14.5, 65, 8.1, 300, 16, 16, 7.5),
    "RTX-4090": (23.5, 165.2, 82.6, 1008, 32, 32, 8.9),
    "RTX-3090": (23.5, 71, 35.6, 936, 32, 32, 8.6),
    "RTX-3080": (9.7, 59.5, 29.8, 760, 32, 32, 8.6),
    "MI300X": (191, 1307, 163.4, 5300, 448, 64, 9.0),
    "MI210": (63.9, 181, 45.3, 1600, 32, 32, 9.0),
}
CARDS = {
    name: Card.model_validate({"name": name, "memory": int(gib * GIB), **dict(zip(_COLUMNS, rest, strict=True))})
    for name, (gib, *rest) in _ROWS.items()
}
# Rough rates for one CPU rank. They only order the first trials, which then correct them.
CPU_RANK = Card(
    name="CPU", memory=0, tflops=0.2, fp32_tflops=0.1, memory_gb_per_s=10, link_gb_per_s=1, per_node=1 << 20
)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]*\d+[a-z]*|pcie", re.sub(r"rtx(?=\w)", "rtx ", name.lower())))


def parse_card(given: object) -> Card:
    """From a name, or from a job file's description of another card."""
    if not isinstance(given, dict):
        wanted = _words(str(given))
        found = [card for name, card in CARDS.items() if wanted and _words(name) == wanted - {"sxm4", "sxm5"}]
        found = found or [card for name, card in CARDS.items() if wanted and _words(name) - {"pcie"} > wanted]
        if len(found) > 1:
            raise BadInput(f"'{given}' comes in several sizes. Give {' or '.join(card.name for card in found)}.")
        if not found:
            raise BadInput(f"'{given}' is not a known card. {suggest(given, CARDS)} A job file can describe another.")
        return found[0]
    try:
        return Card(**dict(_DescribedCard(**given)))
    except ValidationError as error:
        first = error.errors()[0]
        hint = suggest(first["loc"][0], Card.model_fields) if first["type"] == "extra_forbidden" else ""
        raise BadInput(f"{first['loc'][0]}: {first.get('ctx', {}).get('error', first['msg'] + '.')} {hint}") from None


def card_of(hardware: Hardware) -> Card:
    """The rates of hardware that is present. An unknown GPU gets an A100's."""
    if hardware.device == "cpu":
        return CPU_RANK
    words = _words(hardware.name)
    matching = [card for name, card in CARDS.items() if _words(name) <= words]
    matching = matching or [card for name, card in CARDS.items() if name.split("-")[0].lower() in words]
    card = matching[-1] if matching else CARDS["A100-80GB"]
    return card.model_copy(update={"capability": hardware.capability or card.capability})
