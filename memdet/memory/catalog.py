"""Cards by size or by name. Nothing here imports torch, so that `memdet presets` answers at once."""

import difflib
import re

from memdet.errors import ConfigError
from memdet.units import GIB

# A desktop commonly holds 0.5 to 2 GB, and the CUDA context some 400 MB; the allocator counts neither.
SET_ASIDE_BYTES = 2 * GIB
ASSUMED_CAPABILITY = (8, 6)  # for a bare size: an RTX 30 card

# Size in GB and compute capability. Where a card was sold in two sizes, its bare name is the one listed without.
KNOWN_CARDS: dict[str, tuple[int, tuple[int, int]]] = {
    "V100": (16, (7, 0)),
    "T4": (15, (7, 5)),
    "GTX 1630": (4, (7, 5)),
    "GTX 1650": (4, (7, 5)),
    "GTX 1650 Super": (4, (7, 5)),
    "GTX 1650 Ti": (4, (7, 5)),
    "GTX 1660": (6, (7, 5)),
    "GTX 1660 Super": (6, (7, 5)),
    "GTX 1660 Ti": (6, (7, 5)),
    "T600": (4, (7, 5)),
    "T1000": (4, (7, 5)),
    "T1200": (4, (7, 5)),
    "T2000": (4, (7, 5)),
    "RTX 2060": (6, (7, 5)),
    "RTX 2060 Super": (8, (7, 5)),
    "RTX 2070": (8, (7, 5)),
    "RTX 2070 Super": (8, (7, 5)),
    "RTX 2080": (8, (7, 5)),
    "RTX 2080 Super": (8, (7, 5)),
    "RTX 2080 Ti": (11, (7, 5)),
    "A100": (40, (8, 0)),
    "RTX A2000": (6, (8, 6)),
    "RTX 3050": (8, (8, 6)),
    "RTX 3060": (12, (8, 6)),
    "RTX 3060 Ti": (8, (8, 6)),
    "RTX 3070": (8, (8, 6)),
    "RTX 3070 Ti": (8, (8, 6)),
    "RTX 3080": (10, (8, 6)),
    "RTX 3080 Ti": (12, (8, 6)),
    "RTX 3090": (24, (8, 6)),
    "RTX 3090 Ti": (24, (8, 6)),
    "L4": (24, (8, 9)),
    "RTX 4050": (6, (8, 9)),  # sold only in laptops
    "RTX 4060": (8, (8, 9)),
    "RTX 4060 Ti": (8, (8, 9)),
    "RTX 4070": (12, (8, 9)),
    "RTX 4070 Super": (12, (8, 9)),
    "RTX 4070 Ti": (12, (8, 9)),
    "RTX 4070 Ti Super": (16, (8, 9)),
    "RTX 4080": (16, (8, 9)),
    "RTX 4080 Super": (16, (8, 9)),
    "RTX 4090": (24, (8, 9)),
    "RTX 5050": (8, (12, 0)),
    "RTX 5060": (8, (12, 0)),
    "RTX 5060 Ti": (8, (12, 0)),
    "RTX 5070": (12, (12, 0)),
    "RTX 5070 Ti": (16, (12, 0)),
    "RTX 5080": (16, (12, 0)),
    "RTX 5090": (32, (12, 0)),
    "RTX 3050 Laptop": (4, (8, 6)),
    "RTX 3050 Ti Laptop": (4, (8, 6)),
    "RTX 3060 Laptop": (6, (8, 6)),
    "RTX 3070 Laptop": (8, (8, 6)),
    "RTX 3070 Ti Laptop": (8, (8, 6)),
    "RTX 3080 Laptop": (8, (8, 6)),
    "RTX 3080 Ti Laptop": (16, (8, 6)),
    "RTX 4050 Laptop": (6, (8, 9)),
    "RTX 4060 Laptop": (8, (8, 9)),
    "RTX 4070 Laptop": (8, (8, 9)),
    "RTX 4080 Laptop": (12, (8, 9)),
    "RTX 4090 Laptop": (16, (8, 9)),
    "RTX 5050 Laptop": (8, (12, 0)),
    "RTX 5060 Laptop": (8, (12, 0)),
    "RTX 5070 Laptop": (8, (12, 0)),
    "RTX 5070 Ti Laptop": (12, (12, 0)),
    "RTX 5080 Laptop": (16, (12, 0)),
    "RTX 5090 Laptop": (24, (12, 0)),
}

# A size alone, as in "12", "11.5" or "16GB".
BARE_SIZE = re.compile(r"(?P<size>\d{1,3}(?:\.\d+)?)\s*(?:gi?b?)?")
# A size within a name, as in "rtx 3060 8gb" or "rtx 3050 6gb laptop".
SIZED_NAME = re.compile(r"(?P<before>.+?)[\s_-]*(?<!\d)(?P<size>\d{1,2})\s*gi?b?(?![a-z])(?P<after>.*)")
# What tells no two cards apart.
FILLER = re.compile(r"nvidia|geforce|tesla|quadro|[gr]tx|sxm\d?|pcie|gpu|[\s_-]")


def is_auto(gpu: str | float) -> bool:
    return str(gpu).strip().lower() == "auto"


def read_card(gpu: str | float) -> tuple[str, int, tuple[int, int]]:
    """Return the name, the bytes and the compute capability of a size in GB, or a name with or without a size."""
    text = str(gpu).strip().lower()
    bare = BARE_SIZE.fullmatch(text)
    if bare and float(bare["size"]) > 0:
        size = float(bare["size"])
        return f"{size:g} GB card", int(size * GIB), ASSUMED_CAPABILITY

    name, given_gb = known_name(text)
    if name is None or given_gb == 0:
        raise ConfigError(
            f"Unknown GPU '{gpu}'.{_suggestion(text)} Any card can be given by its size in GB, as in --gpu 12."
        )
    usual_gb, capability = KNOWN_CARDS[name]
    size_gb = given_gb or usual_gb
    return f"{name} ({size_gb} GB)", size_gb * GIB, capability


def known_name(text: str) -> tuple[str | None, int | None]:
    """Return the catalog's name for a card as a user or the driver spells it, and the GB that the text gives."""
    text = re.sub(r"[()]", "", text.lower())
    size_gb = None
    sized = SIZED_NAME.fullmatch(text)
    if sized:
        text = sized["before"] + sized["after"]
        size_gb = int(sized["size"])
    return _names_by_plain_form().get(_plain(text)), size_gb


def budget_of_size(nominal_bytes: int) -> int:
    """Return what a plan may use of a card: all but 2 GiB, or of a small card all but a quarter."""
    return nominal_bytes - min(SET_ASIDE_BYTES, nominal_bytes // 4)


def _suggestion(text: str) -> str:
    names = _names_by_plain_form()
    near = difflib.get_close_matches(_plain(text), names, n=1)
    if not near:
        return ""
    return f" Did you mean '{names[near[0]]}'?"


def _names_by_plain_form() -> dict[str, str]:
    return {_plain(name): name for name in KNOWN_CARDS}


def _plain(name: str) -> str:
    """Reduce "NVIDIA GeForce RTX 4070 Mobile" to "4070laptop"."""
    return FILLER.sub("", name.lower()).replace("mobile", "laptop")
