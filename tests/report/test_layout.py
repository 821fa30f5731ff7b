"""The page as a browser lays it out."""

import json
import os
import re
import shutil
import subprocess

import pytest
from saved_runs import perfect_prediction, record

from memdet.evaluation.analysis import summarise
from memdet.evaluation.scoring import score
from memdet.report.page import fill_page
from memdet.report.sections import evaluation_section

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
CLASS_LISTS = [
    ["cat", "dog", "bird", "fish"],
    ["Person", "Car", "Bicycle", "OtherVehicle"],
    ["WWWWWWW", "MMMMMMM", "横断歩道の標識", "background", "a"],
    [f"a crack of more than {number} mm in the_left_bank_of_the_northern_spillway" for number in range(3)],
    [f"{'a_long_name_' * 6}{number}" for number in range(30)],
]
MEASURE = """<script>
const hidden = [...document.querySelectorAll('.confusion, .confusion :is(th, td, span), .card > div')]
  .filter(part => part.scrollWidth > part.clientWidth + 1 && part.clientWidth).map(part => part.outerHTML.slice(0, 99));
document.title = JSON.stringify([document.querySelectorAll('.confusion').length, hidden]);
</script>"""


def page_of(classes, folder):
    records = [record(*((index, (10, 10, 50, 50)) for index in range(len(classes))))]
    predictions = [perfect_prediction(records[0])]
    summary = summarise(1, score(records, classes, predictions, masks=False), records, predictions)
    section = evaluation_section(lambda *_: folder / "none.jpg", classes, summary) | {"charts": []}
    for row in section["confusion"]["rows"]:
        row["cells"][0]["count"] = 12_345
    return fill_page(name="a", split="val", evaluation=section, headlines=[], facts=[])


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_all_of_the_confusion_matrix_shows_at_1200_pixels(tmp_path):
    page = tmp_path / "pages.html"
    page.write_text("".join(page_of(classes, tmp_path) for classes in CLASS_LISTS) + MEASURE, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags = [*flags.split(), "disable-sync", "window-size=1200,900", "dump-dom", f"user-data-dir={tmp_path / 'own'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")  # it does not start as root without

    command = [CHROMIUM, *(f"--{flag}" for flag in flags), page.as_uri()]
    laid_out = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, check=True).stdout

    assert json.loads(re.search(r"<title>(.*?)</title>", laid_out)[1]) == [len(CLASS_LISTS), []]
