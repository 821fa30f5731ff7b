"""The names that images get when they are uploaded to Label Studio, and the names that they had before."""

import re
from collections import defaultdict
from collections.abc import Iterable

from memdet.data.formats.shared.tree import folded, stem_of
from memdet.data.formats.shared.values import INVISIBLE

# Eight hex digits, or a whole UUID. A date such as 20240115 is part of the user's own name.
UPLOAD_PREFIX = re.compile(
    r"^(?!(19|20)\d\d[01]\d[0-3]\d)[0-9a-f]{8}((-[0-9a-f]{4}){3}-[0-9a-f]{12})?(-|__)", re.IGNORECASE
)


class OtherNames:
    """The images that a name can mean, if none has that very name."""

    def __init__(self, names: Iterable[str]) -> None:
        self._as_typed: dict[str, set[str]] = defaultdict(set)
        self._as_uploaded: dict[str, set[str]] = defaultdict(set)
        self._without_prefix: dict[str, set[str]] = defaultdict(set)
        for name in names:
            for spelling in (name, stem_of(name)):
                self._as_typed[_visible(spelling)].add(name)
                self._as_uploaded[_uploaded(spelling)].add(name)
                if UPLOAD_PREFIX.match(name):
                    self._without_prefix[_uploaded(UPLOAD_PREFIX.sub("", spelling))].add(name)

    def of(self, name: str) -> list[str]:
        """Two different prefixes never match: they mark two uploads, which may be two photos."""
        if same := self._as_typed.get(_visible(name)):
            return sorted(same)
        if not UPLOAD_PREFIX.match(name):
            return sorted(self._without_prefix.get(_uploaded(name), ()))
        before = UPLOAD_PREFIX.sub("", name)
        return sorted(self._as_typed.get(_visible(before)) or self._as_uploaded.get(_uploaded(before)) or ())


def _visible(name: str) -> str:
    """Text that was pasted from a page or a terminal brings no-break spaces and unseen characters."""
    return folded(INVISIBLE.sub("", name).replace("\xa0", " ").strip())


def _uploaded(name: str) -> str:
    """An upload's name loses what Django's get_valid_filename removes."""
    return re.sub(r"[^-\w.]", "", _visible(name).replace(" ", "_"))
