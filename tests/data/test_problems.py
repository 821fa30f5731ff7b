import re
from pathlib import Path

import memdet
from memdet.data.problems import KINDS, PROBLEMS_PAGE

ROOT = Path(__file__).parents[2]
SECTIONS = {"Errors": "error", "Warnings": "warning", "Repairs": "repaired"}


def test_the_manual_explains_every_problem_under_its_severity_and_with_a_remedy():
    documented = {}
    for section in (ROOT / PROBLEMS_PAGE).read_text(encoding="utf-8").split("\n## ")[1:]:
        introduction, *entries = section.split("\n### ")
        for entry in entries:
            kind, explanation, remedy = entry.strip().split("\n\n")
            assert explanation and remedy.startswith("**Remedy:** "), kind
            documented[kind] = SECTIONS[introduction.split()[0]]
    assert documented == {kind: severity for kind, (severity, _) in KINDS.items()}


def test_every_kind_of_problem_is_one_that_some_check_reports():
    files = [path for path in Path(memdet.__file__).parent.glob("data/**/*.py") if path.name != "problems.py"]
    quoted = set(re.findall(r'"([a-z-]+)"', "".join(path.read_text(encoding="utf-8") for path in files)))
    assert set(KINDS) - quoted == set()
