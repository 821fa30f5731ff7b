"""How a dataset is read: the keys of `dataloader.dataset`, less `source`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from difflib import get_close_matches
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt

from memdet.errors import ConfigError
from memdet.validation import Fraction, check_fields

PREFIX = "dataloader.dataset."
# What the word `legacy` stands for in each key that takes it.
LEGACY_WORDS = {"levels": "bit-depth", "splits": "any-word", "class_list": "as-listed"}


def _rising(bounds: list[float]) -> list[float]:
    low, high = bounds
    if low >= high:
        raise ValueError("the range is empty")
    return bounds


def _known_encoding(name: str) -> str:
    if name != "auto":
        try:
            "a".encode(name)
        except LookupError as error:
            raise ValueError(error) from None
    return name


def _number_as_text(name: Any) -> Any:
    return str(name) if type(name) in (int, float) else name


def _without_repeats(names: list[str]) -> list[str]:
    return list(dict.fromkeys(names))


Format = Literal["auto", "coco", "voc", "yolo", "dota", "labelme", "cvat", "labelstudio", "createml", "csv", "masks"]
# The formats that memdet writes. `formats/registry.py` has each one's reader and writer, but is slow to import.
WRITTEN_FORMATS = (
    *("coco", "yolo", "yolo-boxes", "voc", "cvat", "labelstudio", "labelme"),
    *("xanylabeling", "dota", "rolabelimg"),
)

Source = Annotated[str, Field(min_length=1)]
Sources = Annotated[
    Source | Annotated[list[Source], Field(min_length=1)] | None,
    Field(description="a path, a name, or a list of them"),
]

# A class that is known by its number may be given as a number.
ClassName = Annotated[str, Field(pattern=r"\S"), BeforeValidator(_number_as_text)]
ClassesToKeep = Annotated[list[ClassName], Field(min_length=1), AfterValidator(_without_repeats)]
NewClassNames = Annotated[dict[Annotated[str, Field(pattern=r"\S")], ClassName | None], Field(min_length=1)]
Classes = Annotated[
    ClassesToKeep | NewClassNames | None,
    Field(description="a list such as [cat, dog], or a map such as {kitten: cat, bird: null}"),
]

Encoding = Annotated[
    str, AfterValidator(_known_encoding), Field(description="auto, or a code page such as cp1251, gbk or shift_jis")
]

Range = Annotated[list[int | float], Field(min_length=2, max_length=2), AfterValidator(_rising)]
Levels = Annotated[
    Literal["auto", "per-image", "bit-depth"] | Range | Annotated[list[Range], Field(min_length=3, max_length=3)],
    Field(description="[low, high], three such pairs, or auto, per-image or bit-depth"),
]

OneBand = Annotated[list[NonNegativeInt], Field(min_length=1, max_length=1)]
ThreeBands = Annotated[list[NonNegativeInt], Field(min_length=3, max_length=3)]
Bands = Annotated[
    Literal["auto"] | OneBand | ThreeBands, Field(description="auto, or a list of one or three bands, counted from 0")
]


@dataclass(frozen=True)
class DatasetOptions:
    """The options are checked as they are made. Lists and maps become plain ones, so that a run can store `asdict`."""

    format: Format = "auto"
    crowd: Literal["auto", "objects", "ignore"] = "auto"
    val_data: Sources = None  # where the validation split lies apart
    val_fraction: Fraction = 0.2
    group_copies: bool = True  # copies and a video's frames are held out together, and no copy in training is scored
    skip_bad_images: bool = False
    classes: Classes = None  # those to keep, or new names; None drops one
    class_list: str = "auto"  # the file that names the classes of YOLO or of masks, where several disagree
    splits: Literal["auto", "folders", "files", "none", "any-word"] = "auto"  # whose names say an image's split
    corners: Literal["auto", "always", "never"] = "auto"  # whether labels are read as oriented boxes
    dont_care: Literal["ignore", "class"] = "ignore"  # what the label DontCare means
    literal_labels: bool = False  # take each shape, row and name as it stands, with no repair
    encoding: Encoding = "auto"  # of label files
    orientation: Literal["auto", "stored", "upright"] = "auto"  # which pixels of a turned photo the labels are for
    levels: Levels = "auto"  # the range of pixels that have more than 8 bits
    bands: Bands = "auto"  # the bands or pages to read
    colours: Literal["auto", "stored"] = "auto"  # transparency and HDR as a viewer shows them, or the stored values

    def __post_init__(self) -> None:
        for name, word in LEGACY_WORDS.items():
            if isinstance(getattr(self, name), str) and getattr(self, name) == "legacy":
                object.__setattr__(self, name, word)
        check_fields(self, PREFIX)

    @classmethod
    def of(cls, keys: Mapping[Any, Any]) -> "DatasetOptions":
        """Take a config's `dataloader.dataset`, or keyword arguments. What they leave out has its default."""
        known = [field.name for field in fields(cls)]
        for key in keys:
            if key not in (*known, "source"):
                raise ConfigError(f"Unknown key '{PREFIX}{key}'. {_hint(str(key), known)}")
        return cls(**{key: keys[key] for key in known if key in keys})

    def over(self, other: "DatasetOptions") -> "DatasetOptions":
        """Return these options, with those of `other` where these have their default."""
        changed = {key: value for key, value in asdict(self).items() if value != getattr(DEFAULTS, key)}
        return replace(other, **changed)


def _hint(key: str, known: list[str]) -> str:
    nearest = get_close_matches(key, known, n=1)
    if nearest:
        return f"Did you mean '{PREFIX}{nearest[0]}'?"
    return f"A dataset's keys are {', '.join(known)}."


DEFAULTS = DatasetOptions()
# The words that each key takes, for the keys that take nothing else.
CHOICES = {field.name: get_args(field.type) for field in fields(DatasetOptions) if get_origin(field.type) is Literal}
