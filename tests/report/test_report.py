import base64
import json
import re
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import tiny
from PIL import Image
from saved_runs import perfect_prediction, photo, prediction, record, saved_run

import memdet
from memdet.data.annotations.drawing import caption
from memdet.evaluation.scoring import score
from memdet.report import Reporter, pictures

CLASSES = ["<script>cat", "$狗$", "never seen"]
GIB = 2**30
A, B, C = (10, 10, 50, 50), (70, 20, 120, 90), (140, 90, 190, 140)


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.rows, self.text, self._in_row = [], [], "", False
        self.feed((folder / "report.html").read_text(encoding="utf-8"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])
            self._in_row = True

    def handle_endtag(self, tag):
        self._in_row &= tag != "tr"

    def handle_data(self, data):
        self.text += f" {data}"
        if self._in_row and data.strip():
            self.rows[-1].append(data.strip())

    def values(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]


@pytest.fixture
def records(tmp_path):
    objects = {"easy.png": [(0, A)], "hard.png": [(0, A), (1, B), (1, C)]}
    return [record(*items, file_name=photo(tmp_path / "images" / name)) for name, items in objects.items()]


@pytest.fixture
def flawed():
    return [prediction((0, A, 0.9), (1, C, 0.1)), prediction((0, A, 0.8), (0, B, 0.75), (1, C, 0.7))]


def evaluate(reporter, iteration, records, predictions, *, is_best=True, is_final=False):
    evaluation = score(records, CLASSES, predictions, masks=False)
    reporter.show_evaluation(iteration, evaluation, records, predictions, is_best=is_best, is_final=is_final)


def test_the_report_holds_every_part_and_refers_to_nothing_outside_itself(tmp_path, records, flawed, caplog):
    plan = {"peak_allocated_bytes": 4 * GIB, "peak_reserved_bytes": 5 * GIB, "budget_bytes": 10 * GIB}
    (tmp_path / "plan.json").write_text(json.dumps(plan | {"breakdown": {"weights": GIB}}), encoding="utf-8")
    reporter = Reporter(tmp_path, CLASSES)
    for iteration in range(500):
        memory = {"peak_memory_bytes": (3 if iteration == 77 else 2) * GIB, "peak_reserved_bytes": 4.5 * GIB}
        reporter.log_scalars(iteration, {"total_loss": 9 / (1 + iteration), "time": 2.0, "data_time": 0.5, **memory})
    for seed in range(5):
        reporter.show_samples([tiny.sample(3, seed=seed), tiny.sample(0)])
    evaluate(reporter, 499, records, flawed)
    reporter.close()

    page = Page(tmp_path)
    assert not caplog.records
    assert all(source.startswith("data:image/") for source in page.values("src"))
    assert all(link.startswith("#") for link in page.values("href"))
    assert "script" not in {tag for tag, _ in page.tags}
    pictures = " | ".join(page.values("alt"))
    for chart in ("Loss", "Average precision", "Precision against recall", "Score threshold", "Peak memory"):
        assert f"Chart: {chart}" in pictures
    assert pictures.count("Augmented training sample") == 8
    assert "75% model, 25% data. Raise dataloader.train.num_workers" in page.text
    assert ["allocated", "4.00 GiB", "3.00 GiB", "75%"] in page.rows
    assert re.search(r"Worst validation images.* hard\.png 1 of another class Typical", page.text)
    # At the best threshold: both cats are found, one dog is found, and one is taken for a cat.
    assert ["<script>cat", "2", "0", "0", "0"] in page.rows
    assert ["$狗$", "1", "1", "0", "0"] in page.rows
    assert ["$狗$", "2", "50.5", "100.0", "50.0"] in page.rows
    assert ["never seen", "0", "–", "–", "–"] in page.rows


def test_predict_takes_the_threshold_of_the_weights_that_it_loads(tmp_path, records, flawed):
    saved_run(tmp_path, classes=CLASSES)
    (tmp_path / "model_best.safetensors").write_bytes((tmp_path / "model_final.safetensors").read_bytes())
    reporter = Reporter(tmp_path, CLASSES)
    evaluate(reporter, 9, records, flawed)
    evaluate(reporter, 19, records, [prediction((0, A, 0.3)), prediction()], is_best=False, is_final=True)
    reporter.close()

    assert memdet.Detector.load(tmp_path).threshold == pytest.approx((0.1 + 0.7) / 2, abs=0.002)
    assert memdet.Detector.load(tmp_path, weights="final").threshold == pytest.approx(0.3 / 2, abs=0.002)
    assert "The weights of step 10," in Page(tmp_path).text


def test_pictures_of_an_earlier_evaluation_do_not_outlive_it(tmp_path, records, flawed):
    reporter = Reporter(tmp_path, CLASSES)
    evaluate(reporter, 9, records, flawed)
    with Image.open(tmp_path / "predictions" / "worst_1.jpg") as picture:
        assert picture.width > 2 * picture.height  # two landscape panels
    evaluate(reporter, 19, records, [perfect_prediction(item) for item in records])
    reporter.close()
    assert sorted(path.name for path in (tmp_path / "predictions").iterdir()) == ["example_1.jpg", "example_2.jpg"]


def test_scalars_alone_make_a_report_that_reloads_only_while_training(tmp_path, caplog):
    reporter = Reporter(tmp_path, [])
    reporter.write()
    assert Page(tmp_path).values("http-equiv") == ["refresh"]
    reporter.log_scalars(0, {"total_loss": 2.5, "loss_box": 0.0, "lr": float("nan"), "bbox/AP": None})
    reporter.log_scalars(1, {"bbox/AP": 41.26})
    reporter.close()

    assert not caplog.records
    assert not Page(tmp_path).values("http-equiv")
    assert "41.3 box AP" in Page(tmp_path).text


def test_a_resumed_run_keeps_its_past_and_forgets_the_steps_that_were_lost(tmp_path, records, flawed):
    first, lines = Reporter(tmp_path, CLASSES), []
    for iteration, seconds in ((0, 1.0), (1, 1.0), (2, 100.0), (3, 100.0)):
        first.log_scalars(iteration, {"time": seconds, "data_time": 0})
        lines.append(json.dumps({"iteration": iteration, "time": seconds, "data_time": 0}))
    evaluate(first, 1, records, flawed)
    first.close()
    (tmp_path / "metrics.json").write_text("\n".join([*lines, '{"iterat']), encoding="utf-8")

    second = Reporter(tmp_path, CLASSES, resumed_at=2)
    second.log_scalars(2, {"time": 4.0, "data_time": 0})
    second.close()

    assert "A step takes 2 s" in Page(tmp_path).text
    assert "hard.png 1 of another class" in Page(tmp_path).text


def test_a_failure_is_told_once_and_does_not_end_the_run(tmp_path, records, flawed, caplog):
    (tmp_path / "plan.json").write_text("{", encoding="utf-8")
    (tmp_path / "images" / "hard.png").unlink()
    reporter = Reporter(tmp_path, CLASSES)
    evaluate(reporter, 0, records, flawed)
    reporter.write()
    reporter.write()
    assert ["hard.png" in message for message in caplog.messages] == [True, False]

    (tmp_path / "plan.json").unlink()
    reporter.close()
    assert "Confusion matrix" in Page(tmp_path).text


def test_the_report_says_what_ran_and_not_what_was_planned_for_a_card(tmp_path):
    run = memdet.train(
        **tiny.selection("small", tiny.scenes(tmp_path / "data"), tmp_path / "run", {"train.max_iter": 1}, gpu=12)
    )
    assert json.loads((run.folder / "plan.json").read_text(encoding="utf-8"))["precision"] == "bf16"
    assert "fp32 precision" in Page(run.folder).text
    assert "for a card, in bf16, and this run used fp32" in Page(run.folder).text


def test_the_micro_batch_is_the_one_after_a_recovery(tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps({"micro_batch_size": 4}), encoding="utf-8")
    reporter = Reporter(tmp_path, CLASSES)
    for iteration, size in enumerate((4, 2)):
        reporter.log_scalars(iteration, {"micro_batch_size": size})
    reporter.close()
    assert "3 classes · micro-batch 2 " in Page(tmp_path).text


@pytest.mark.skipif(sys.platform != "linux", reason="other systems' names are always Unicode")
def test_a_file_name_that_is_not_utf_8_does_not_cost_the_report(tmp_path):
    reporter = Reporter(tmp_path, CLASSES)
    evaluate(reporter, 0, [record((0, A), file_name=photo(tmp_path / "caf\udce9.png"))], [prediction((0, B, 0.9))])
    reporter.close()
    assert "caf?.png 1 missed" in Page(tmp_path).text


def test_the_example_for_exports_has_the_commonest_shape_among_images_with_objects(tmp_path):
    shapes = [(30, 90, ()), (30, 90, ()), (30, 90, ()), (60, 60, [(0, A)]), (80, 60, [(0, A)]), (160, 120, [(0, A)])]
    records = [
        record(*objects, file_name=photo(tmp_path / f"{index}.png", height, width), height=height, width=width)
        for index, (height, width, objects) in enumerate(shapes)
    ]
    reporter = Reporter(tmp_path, CLASSES)
    evaluate(reporter, 0, records, [prediction()] * len(records))
    reporter.close()
    with Image.open(tmp_path / "example.jpg") as example:
        assert example.size == (60, 80)


def svg_texts(folder, title):
    (source,) = (tag["src"] for _, tag in Page(folder).tags if tag.get("alt") == f"Chart: {title}")
    return re.findall(r">([^<>]+)</text>", base64.b64decode(source.partition(",")[2]).decode())


@pytest.mark.parametrize("logs_epochs", [True, False])
def test_curves_run_over_epochs_where_those_were_logged(tmp_path, logs_epochs):
    reporter = Reporter(tmp_path, CLASSES)
    for step in range(100, 3001, 100):  # the first thousand are from a release that logged none
        epoch = {"epoch": step / 250} if logs_epochs and step > 1000 else {}
        reporter.log_scalars(step - 1, {"total_loss": 0.5, **epoch})
    reporter.close()
    texts = set(svg_texts(tmp_path, "Loss"))
    assert {"step", "2,000"} <= texts
    assert ({"epoch", "10"} <= texts) == ("epoch 12.0" in Page(tmp_path).text) == logs_epochs


@pytest.mark.filterwarnings("error")
def test_curves_are_also_pictures_which_replace_none_of_the_users(tmp_path, records, flawed, caplog):
    theirs = Path(photo(tmp_path / "report_curves" / "loss.png"))
    before, classes = theirs.read_bytes(), [r"_$\nosuch{$", "$狗$", "never seen"]
    for _ in range(2):
        reporter = Reporter(tmp_path, classes)
        reporter.log_scalars(0, {"total_loss": 2.5})
        evaluation = score(records, classes, flawed, masks=False)
        reporter.show_evaluation(0, evaluation, records, flawed, is_best=True, is_final=True)
        reporter.close()
    assert not caplog.records
    assert theirs.read_bytes() == before
    names = {path.stem for path in theirs.parent.glob("*.png")}
    assert names == {"loss", "loss-2", "ap", "precision_recall", "threshold"}


def test_every_missed_object_is_named_even_in_a_crowded_picture(tmp_path, monkeypatch):
    boxes = [(x, y, x + 12, y + 12) for x in range(0, 180, 30) for y in range(20, 140, 30)]
    crowded, captions = record(*((1, box) for box in boxes), file_name=photo(tmp_path / "a.png")), []
    monkeypatch.setattr(pictures, "caption", lambda text, *look: captions.append(text) or caption(text, *look))
    evaluate(Reporter(tmp_path, CLASSES), 0, [crowded], [prediction((1, boxes[0], 0.9))])
    assert captions.count("missed $狗$") == 2 * 23  # as the worst image, and as a typical one
    assert "Truth: 23 missed" in captions


def test_an_object_of_another_class_is_drawn_as_one_mistake(tmp_path, records, flawed, monkeypatch):
    captions = []
    monkeypatch.setattr(pictures, "caption", lambda text, *look: captions.append(text) or caption(text, *look))
    evaluate(Reporter(tmp_path, CLASSES), 0, records, flawed)
    assert {"$狗$, taken for <script>cat", "<script>cat 0.75", "Prediction: 0 false, 1 of another class"} <= {*captions}
    assert not [text for text in captions if text.startswith(("missed", "false"))]
