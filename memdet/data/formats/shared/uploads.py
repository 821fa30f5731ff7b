"""The names that images get when they are uploaded to Label Studio, and the names that they had before."""

import re
from collections import defaultdict
from collections.abc import Iterable

from memdet.data.formats.shared.tree import folded, stem_of
from memdet.data.formats.shared.values import without_pasted_characters

# Eight hex digits, or a whole UUID. A date such as 20240115 is part of the user's own name.
UPLOAD_PREFIX = re.compile(
    r"^(?!(19|20)\d\d[01]\d[0-3]\d)[0-9a-f]{8}((-[0-9a-f]{4}){3}-[0-9a-f]{12})?(-|__)", re.IGNORECASE
)


class OtherNames:
    """Finds the images that a name can mean, when none has that very name."""

    def __init__(self, image_names: Iterable[str]) -> None:
        self._by_visible_name: dict[str, set[str]] = defaultdict(set)
        self._by_uploaded_name: dict[str, set[str]] = defaultdict(set)
        self._uploads_without_prefix: dict[str, set[str]] = defaultdict(set)
        for name in image_names:
            for spelling in (name, stem_of(name)):
                self._by_visible_name[_visible(spelling)].add(name)
                self._by_uploaded_name[_uploaded(spelling)].add(name)
                if UPLOAD_PREFIX.match(name):
                    self._uploads_without_prefix[_uploaded(UPLOAD_PREFIX.sub("", spelling))].add(name)

    def of(self, name: str) -> list[str]:
        """Two different prefixes never match, since they mark two uploads, which may be two photos."""
        if same := self._by_visible_name.get(_visible(name)):
            return sorted(same)
        if not UPLOAD_PREFIX.match(name):  # the label has the user's name, and the image may be the upload
            return sorted(self._uploads_without_prefix.get(_uploaded(name), ()))
        original = UPLOAD_PREFIX.sub("", name)
        if same := self._by_visible_name.get(_visible(original)):
            return sorted(same)
        return sorted(self._by_uploaded_name.get(_uploaded(original), ()))


def _visible(name: str) -> str:
    return folded(without_pasted_characters(name).strip())


def _uploaded(name: str) -> str:
    """An upload's name loses what Django's get_valid_filename removes."""
    return re.sub(r"[^-\w.]", "", _visible(name).replace(" ", "_"))
