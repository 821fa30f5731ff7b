import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pytest
from omegaconf import ListConfig
from pydantic import Field, PositiveInt

from memdet.errors import ConfigError
from memdet.validation import Fraction, check_fields


@dataclass(frozen=True)
class Options:
    depth: PositiveInt = 12
    width: Annotated[int, Field(ge=4)] = 8
    rate: Fraction = 0.5
    flip: Literal["auto"] | bool = "auto"
    mode: Literal["fast", "exact", "rough"] = "fast"
    sizes: tuple[PositiveInt, PositiveInt] = (1, 2)
    file: str = ""
    transform: Any = None
    array: np.ndarray | None = None

    def __post_init__(self):
        check_fields(self, "my.")


@pytest.mark.parametrize(
    ("name", "value", "takes"),
    [
        ("depth", True, "a whole number of at least 1."),
        ("width", "8", "a whole number of at least 4."),
        ("rate", float("nan"), "a number of at least 0 and below 1."),
        ("flip", "no", "auto, or True or False."),
        ("mode", "exakt", "fast, exact or rough. Did you mean exact?"),
        ("sizes", [3], "a list of 2 values, each a whole number of at least 1."),
        ("file", 7, "text."),
    ],
)
def test_a_refusal_names_the_key_and_says_what_it_takes(name, value, takes):
    with pytest.raises(ConfigError, match=re.escape(f"my.{name} is {value!r}, but takes {takes}")):
        Options(**{name: value})


def test_values_are_stored_in_their_declared_form_and_objects_are_left_alone():
    array = np.zeros(2)
    options = Options(np.int64(3), flip=0, sizes=ListConfig([3, 4]), file=Path("a"), transform=print, array=array)
    assert type(options.depth) is int and options.flip is False
    assert (options.sizes, options.file, options.transform) == ((3, 4), "a", print) and options.array is array
