from fractions import Fraction

import pytest

from memdet.config import LazyCall as L
from memdet.config import instantiate, load_config
from memdet.config.lazy import as_config, to_plain
from memdet.errors import ConfigError


def test_calls_are_made_innermost_first_with_references_resolved():
    config = as_config({"n": 3, "call": L(sum_of)(parts=[L(Fraction)(numerator=1, denominator="${n}"), 1])})
    config.n = 4
    assert instantiate(config.call) == Fraction(5, 4)
    assert to_plain(config.call)["parts"][0] == {"numerator": 1, "denominator": 4, "_target_": "fractions.Fraction"}


def sum_of(parts):
    return sum(parts)


def test_relative_imports_reach_other_files_and_edits_do_not_leak(tmp_path):
    (tmp_path / "common").mkdir()
    (tmp_path / "my configs").mkdir()
    (tmp_path / "common/base.py").write_text("train = dict(amp=dict(enabled=False))", encoding="utf-8")
    edited, plain = tmp_path / "my configs/edited.py", tmp_path / "my configs/plain.py"
    edited.write_text("from ..common.base import train\ntrain.amp.enabled = True\n_private = {}", encoding="utf-8-sig")
    plain.write_text("from ..common.base import train", encoding="utf-8")

    assert to_plain(load_config(edited)) == {"train": {"amp": {"enabled": True}}}
    assert to_plain(load_config(plain)) == {"train": {"amp": {"enabled": False}}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\ny = z", "line 2: NameError"),
        ("x = (", "SyntaxError"),
        ("from .gone import x", r"gone\.py does not exist"),
    ],
)
def test_a_broken_config_names_the_file_and_the_cause(tmp_path, text, message):
    (tmp_path / "mine.py").write_text(text, encoding="utf-8")
    with pytest.raises(ConfigError, match=rf"mine\.py.*{message}"):
        load_config(tmp_path / "mine.py")
