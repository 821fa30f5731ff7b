"""The table and the page of an audit."""

import base64
import csv
import io
from dataclasses import replace

import numpy as np
from browser import needs_chromium, title_as_json
from PIL import Image
from saved_runs import record

from memdet.evaluation.audit import KINDS, Finding, SplitTrust
from memdet.report import audit

MARKUP = "</script><img src=x onerror=\"document.title='[]'\">"
BOX = [300.0, 100.0, 340.0, 140.0]
USE_THE_PAGE = """<script>
const texts = (selector) => [...document.querySelectorAll(selector)].map((each) => each.textContent);
const state = () => [document.getElementById("position").value, texts("#findings .title")[0] ?? null];
const choose = (name, value) => {
  document.querySelector(`[name=${name}]`).value = value;
  document.getElementById("filters").dispatchEvent(new Event("input"));
  return state();
};
const [left, right] = [...document.querySelectorAll("#findings .own")].map((each) => each.getBoundingClientRect());
const seen = { first: state(), names: texts("#findings b").slice(0, 2) };
seen.elements = document.querySelectorAll("*").length;
seen.isSideBySide = left.top === right.top && left.right < right.left && left.width > 50;
seen.overflows = document.documentElement.scrollWidth > window.innerWidth;
seen.leads = texts(".lead b");
document.getElementById("next").click();
seen.second = state();
seen.loose = choose("kind", "loose");
seen.looseInVal = choose("split", "val");
seen.nothing = choose("file", "no such file");
document.title = JSON.stringify(seen);
</script>"""


def red_square(folder):
    """A record of a blue JPEG with a red square at BOX. The file has four times the size that its labels state."""
    pixels = np.full((1200, 1600, 3), (0, 0, 255), np.uint8)
    pixels[400:560, 1200:1360] = (255, 0, 0)
    Image.fromarray(pixels).save(folder / "a.jpg")
    return record((0, BOX), file_name=folder / "a.jpg", height=300, width=400)


def test_a_crop_shows_the_place_of_its_finding(tmp_path):
    image = red_square(tmp_path)
    [card] = audit._cards(image, [Finding(image["file_name"], "val", "spurious", BOX, "cat", None, 0.5)])
    crop = np.asarray(Image.open(io.BytesIO(base64.b64decode(card["crop"].partition(",")[2]))))
    left, top, width, _ = card["view"]
    rows, columns = np.nonzero(crop[..., 0] > 127)
    red = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) * width / crop.shape[1]
    np.testing.assert_allclose(red + np.array([left, top] * 2), BOX, atol=1.5)


def test_names_stay_text_in_the_table_and_oriented_boxes_get_their_corners(tmp_path):
    image = red_square(tmp_path)
    corners = [[320, 100], [340, 120], [320, 140], [300, 120]]
    finding = Finding(image["file_name"], "val", "wrong-class", BOX, "=1+1", '狗, "big"', 0.5, BOX, corners, corners)
    audit.AuditFolder(tmp_path, overwrite=False).write([finding], [], {("val", finding.file): image}, "a model")
    with (tmp_path / "audit.csv").open(encoding="utf-8-sig", newline="") as file:
        [row] = csv.DictReader(file)
    assert (row["label"], row["suggested"], row["bx"], row["suggested_dy"]) == ("'=1+1", '狗, "big"', "340", "120")


@needs_chromium
def test_the_page_of_ten_thousand_images_draws_a_screenful_and_pages_and_filters_in_a_browser(tmp_path, monkeypatch):
    image = red_square(tmp_path)
    first = Finding("", "", "", BOX, MARKUP, "a_long_name_" * 9, 0.5, BOX)
    [crop] = audit._crops(image, [np.array([200, 0, 400, 200])])
    monkeypatch.setattr(audit, "_crops", lambda _, windows: [crop] * len(windows))  # decoding 3,000 would take a while
    findings = [
        replace(first, file=str(tmp_path / f"{at}.jpg"), split=["train", "train", "val"][at % 3], kind=[*KINDS][at % 4])
        for at in range(10_000)
    ]
    records = {(each.split, each.file): image for each in findings}
    page = audit.render_audit(findings, [SplitTrust("train", 10_000, 10_000, True, 0.9)], records, MARKUP)
    (tmp_path / "audit.html").write_text(page + USE_THE_PAGE, encoding="utf-8")

    seen = title_as_json(tmp_path / "audit.html")

    assert seen.pop("elements") < 1500
    assert seen == {
        "first": ["1 to 48 of 3000", "1. Wrong class"],
        "names": [MARKUP, first.suggested],
        "isSideBySide": True,
        "overflows": False,
        "leads": ["This page shows the first 3,000."],
        "second": ["49 to 96 of 3000", "49. Wrong class"],
        "loose": ["1 to 48 of 750", "4. Loose box"],
        "looseInVal": ["1 to 48 of 250", "12. Loose box"],
        "nothing": ["none", None],
    }
