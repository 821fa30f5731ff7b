"""The page as a browser lays it out."""

from browser import needs_chromium, title_as_json
from saved_runs import perfect_prediction, record

from memdet.evaluation.analysis import summarise
from memdet.evaluation.scoring import score
from memdet.report.page import fill_page
from memdet.report.sections import evaluation_section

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


@needs_chromium
def test_all_of_the_confusion_matrix_shows_at_1200_pixels(tmp_path):
    page = tmp_path / "pages.html"
    page.write_text("".join(page_of(classes, tmp_path) for classes in CLASS_LISTS) + MEASURE, encoding="utf-8")
    assert title_as_json(page) == [len(CLASS_LISTS), []]
