import json
import shutil

import pytest
import tiny
from label_files import Scene, write_coco
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from saved_runs import CLASSES, photo, saved_run

import memdet
from memdet.cli import main
from memdet.cli.eval import _table
from memdet.data.formats.shared.tree import Tree
from memdet.runs.summary import Summary, write_summaries

# A high rate, so that two steps change the scores.
OVERRIDES = {"optimizer.lr": 0.02, "train.eval_period": 2, "dataloader.dataset.val_fraction": 0.5}
OVERRIDES["model.score_threshold"] = 0.0


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run on data with no validation split, evaluated after steps 2 and 4."""
    folder = tmp_path_factory.mktemp("trained")
    data = tiny.scenes(folder / "data", train=10, val=0)
    memdet.train(**tiny.selection("vitdet", data, folder / "run", OVERRIDES))
    return folder


def evaluate(capsys, *words, status=0):
    capsys.readouterr()
    assert main(["eval", *map(str, words), "--json"]) == status
    output = capsys.readouterr()
    return json.loads(output.out or "null"), output.err


def logged_scores(run):
    lines = map(json.loads, (run / "metrics.json").read_text(encoding="utf-8").splitlines())
    return [{name: value for name, value in line.items() if "/" in name} for line in lines if "bbox/AP" in line]


def test_eval_reproduces_the_logged_scores_of_the_best_and_the_final_weights(trained, capsys):
    logged = logged_scores(trained / "run")
    best_step = memdet.Detector.load(trained / "run").summary.step
    assert logged[0] != logged[1]

    scores, remarks = evaluate(capsys, trained / "run")
    assert scores == logged[best_step // 2 - 1]
    assert f"model_best.safetensors (step {best_step}) on 5 val images" in remarks
    assert evaluate(capsys, trained / "run", "--weights", "final")[0] == logged[1]


def test_the_runs_own_data_is_recognised_in_a_new_place_and_other_data_is_scored_if_unseen(trained, tmp_path, capsys):
    moved = shutil.copytree(trained / "data", tmp_path / "moved")
    assert evaluate(capsys, trained / "run", "--data", moved, "--weights=final")[0] == logged_scores(trained / "run")[1]

    # Its first ten scenes are those of the run, which trained on five of them.
    other = tiny.scenes(tmp_path / "other", train=13, val=0)
    for flag, split in (("--data", "train"), ("--val-data", "val")):
        scores, remarks = evaluate(capsys, trained / "run", flag, other)
        assert f"on 8 {split} images" in remarks and "trained on 5 of these images" in remarks
        assert "on_training_images" not in scores


def test_scores_on_training_images_say_so(trained, capsys):
    scores, remarks = evaluate(capsys, trained / "run", "--split", "train")
    assert scores["on_training_images"] is True and "on training images" in remarks


def test_classes_are_joined_by_name(tmp_path, capsys, caplog):
    run, image = saved_run(tmp_path / "run"), photo(tmp_path / "a.png")
    best = memdet.Detector.load(run)(image, threshold=0).detections[0]
    x0, y0, x1, y1 = best.box
    names = ["plate", *sorted(CLASSES, key=lambda name: name == best.label)]  # no index is the model's
    labels = {
        "images": [{"id": 1, "file_name": "a.png", "height": 150, "width": 200}],
        "categories": [{"id": number, "name": name} for number, name in enumerate(names)],
        "annotations": [
            {"id": number, "image_id": 1, "category_id": number, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for number in (0, 3)
        ],
    }
    (tmp_path / "labels.json").write_text(json.dumps(labels), encoding="utf-8")

    scores, remarks = evaluate(capsys, run, "--data", tmp_path / "labels.json")

    assert {name: scores[f"bbox/AP-{name}"] for name in CLASSES} == dict.fromkeys(CLASSES) | {best.label: 100}
    assert "not scored: plate" in remarks + caplog.text


def labels_from_detections(run, folder, ids, **changes):
    """A COCO file in which every other detection of two photos is an object. `ids` numbers its classes."""
    detector, images, objects = memdet.Detector.load(run), [], []
    for number in (905, 17):
        images.append({"id": number, "file_name": f"{number}.png", "height": 150, "width": 200})
        for item in detector(photo(folder / f"{number}.png", seed=number), 0).detections[::2]:
            x, y, right, bottom = item.box
            box = {"bbox": [x, y, right - x, bottom - y], "area": (right - x) * (bottom - y), "iscrowd": 0}
            if item.label in ids:
                objects.append({"id": len(objects) + 1, "image_id": number, "category_id": ids[item.label], **box})
    categories = [{"id": number, "name": name} for name, number in ids.items()]
    labels = {"info": {}, "images": images, "categories": categories, "annotations": objects} | changes
    (folder / "labels.json").write_text(json.dumps(labels), encoding="utf-8")
    return folder / "labels.json"


def store_sideways(labels):
    """Turn a COCO file's images and boxes a quarter to the left, under the EXIF tag that turns them back."""
    content, exif = json.loads(labels.read_bytes()), Image.Exif()
    exif[0x0112] = 6
    for entry in content["images"]:
        with Image.open(path := labels.with_name(entry["file_name"])) as image:
            turned = image.transpose(Image.Transpose.ROTATE_90)
        turned.save(path, exif=exif)
        entry["width"], entry["height"] = turned.size
    for entry in content["annotations"]:
        x, y, width, height = entry["bbox"]
        entry["bbox"] = [y, turned.height - x - width, height, width]
    labels.write_text(json.dumps(content), encoding="utf-8")


@pytest.mark.parametrize("sideways", [False, True])
def test_pycocotools_scores_the_output_with_the_users_own_file(tmp_path, capsys, sideways):
    run = saved_run(tmp_path / "run", max_detections=60)
    labels = labels_from_detections(run, tmp_path, {"star": 3, "disc": 40})
    if sideways:
        store_sideways(labels)

    scores, _ = evaluate(capsys, run, "--data", labels, "--output", tmp_path / "out", "--batch-size=2")

    truth = COCO(labels)
    results = truth.loadRes(str(tmp_path / "out" / "coco_results.json"))
    peer = COCOeval(truth, results, "bbox")
    peer.evaluate(), peer.accumulate(), peer.summarize()
    assert {item["category_id"] for item in results.anns.values()} <= {3, 40}
    assert 20 < scores["bbox/AP"] == pytest.approx(100 * peer.stats[0], abs=1e-4)
    assert evaluate(capsys, run, "--data", labels, "model.max_detections=1")[0]["bbox/AR"] < scores["bbox/AR"]


def test_having_nothing_to_score_fails_unless_the_detections_are_wanted(tmp_path, capsys):
    run = saved_run(tmp_path / "run", max_detections=4)
    plate = {"id": 1, "image_id": 17, "category_id": 2, "bbox": [1, 1, 9, 9]}
    labels = labels_from_detections(run, tmp_path, {"disc": 1, "plate": 2}, annotations=[plate])
    assert "nothing to score" in evaluate(capsys, run, "--data", labels, status=2)[1]
    assert "nothing to score" in evaluate(capsys, run, "--data", labels, "--output", tmp_path / "out")[1]


def test_the_table_of_many_classes_shows_the_weakest():
    lines = _table({"bbox/AP": 50.0, **{f"bbox/AP-c{index}": 100 - index / 20 for index in range(1203)}}).splitlines()
    assert [line.split()[0] for line in lines[1:-1]] == ["AP", *(f"AP-c{index}" for index in range(1202, 1192, -1))]
    assert "10 weakest of 1203 classes" in lines[-1]


def test_a_bad_image_is_named_and_the_rest_are_scored_and_written(trained, tmp_path, capsys):
    data = tiny.scenes(tmp_path / "data", train=1, val=3)
    (data / "val" / "0002.jpg").write_bytes(b"no image")

    scores, remarks = evaluate(capsys, trained / "run", "--data", data, "--output", tmp_path / "out", status=2)

    assert scores["bbox/AP"] is not None
    assert "0002.jpg" in remarks
    results = json.loads((tmp_path / "out" / "coco_results.json").read_text(encoding="utf-8"))
    assert {item["image_id"] for item in results} == {1, 3}


def test_the_table_has_a_row_for_each_score(trained, capsys):
    scores, _ = evaluate(capsys, trained / "run")
    assert main(["eval", str(trained / "run")]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["AP50", f"{scores['bbox/AP50']:.1f}", f"{scores['segm/AP50']:.1f}"] in rows


def test_data_that_cannot_be_scored_is_explained(trained, tmp_path, capsys):
    assert "has no 'test' split. It has train, val" in evaluate(capsys, trained / "run", "--split=test", status=2)[1]

    foreign = saved_run(tmp_path / "foreign", classes=["x", "y", "z"])
    assert "Give one with --data" in evaluate(capsys, foreign, status=2)[1]
    assert "the model has none of them" in evaluate(capsys, foreign, "--data", trained / "data", status=2)[1]

    config = shutil.copytree(trained / "run", tmp_path / "run") / "config.yaml"
    text = config.read_text(encoding="utf-8")
    config.write_text(text.replace(str(trained / "data"), str(tmp_path / "gone")), encoding="utf-8")
    assert "If it has moved, give --data" in evaluate(capsys, tmp_path / "run", status=2)[1]


def test_a_run_remembers_its_joined_data_and_its_classes_whatever_the_paths_are_called(tmp_path, capsys):
    first, second = tiny.scenes(tmp_path / "txt ${x}", train=4, val=2), tiny.scenes(tmp_path / "b", train=3, val=1)
    archive, run = shutil.make_archive(tmp_path / "second", "zip", second), tmp_path / "run ${y}"
    classes = {"disc": "${round}", "triangle": "pointed", "star": "pointed"}
    overrides = {"dataloader.dataset.classes": classes, "train.max_iter": 2, "model.score_threshold": 0.0}
    memdet.train(**tiny.selection("vitdet", [first, archive], run, overrides))
    detector = memdet.Detector.load(run)
    assert detector.classes == ["${round}", "pointed"]
    assert detector.run.setting("dataloader", "dataset")["source"] == [str(first), archive]
    scores, remarks = evaluate(capsys, run)
    assert scores == logged_scores(run)[-1] and "on 3 val images" in remarks
    assert "on 3 val images" in evaluate(capsys, run, "--data", second, "--data", first)[1]
    lone = write_coco(tmp_path / "lone", [Scene("a", objects=[("star", [4, 6, 20, 18], None)])], ["star"])
    assert evaluate(capsys, run, "--data", lone)[0]["bbox/AP-pointed"] is not None
    assert main(["train", "--resume", f"train.output_dir={run}", "train.max_iter=3"]) == 0


def test_the_output_has_a_report_of_any_split_with_precision_recall_and_confusions(tmp_path, capsys):
    run, data = saved_run(tmp_path / "run", score_threshold=0.0), tmp_path / "data"
    detector = memdet.Detector.load(run)
    found = detector(photo(data / "test" / "a.png"), 0).detections
    kept = [item for item in found if item.score >= round(found[3].score - 0.001, 3)]
    point = {"threshold": round(found[3].score - 0.001, 3)}
    write_summaries(run, {"final": Summary(1, 1, "", {}, {}, point, {}, [], [], [])})
    (x0, y0, x1, y1), number = found[0].box, found[0].class_id
    boxes = [[x0, y0, x1 - x0, y1 - y0], [0, 0, 1, 150]]  # one is found, and one is missed
    labels = {
        "images": [{"id": 1, "file_name": "a.png", "height": 150, "width": 200}],
        "categories": [{"id": number, "name": name} for number, name in enumerate(CLASSES)],
        "annotations": [{"id": at, "image_id": 1, "category_id": number, "bbox": box} for at, box in enumerate(boxes)],
    }
    (data / "test" / "labels.json").write_text(json.dumps(labels), encoding="utf-8")
    (data / "report.html").write_text("mine", encoding="utf-8")

    for _ in range(2):  # the second time, the first one's pictures lie among the data
        assert main(["eval", str(run), "--data", str(data), "--split", "test", "--output", str(data)]) == 0
        assert f"{point['threshold']:g}: precision {100 / len(kept):.1f}, recall 50.0" in capsys.readouterr().out

    assert (data / "report.html").read_text(encoding="utf-8") == "mine"
    page = (data / "report-2.html").read_text(encoding="utf-8")
    assert all(part in page for part in ("Confusion matrix", "Worst test images", "<b>50.0</b><span>recall"))
    assert {path.name for path in data.glob("report_*/*")} == {
        "precision_recall.png", "threshold.png", "worst_1.jpg", "example_1.jpg"
    }  # fmt: skip
    assert list(Tree(str(data)).images) == [str(data / "test")]


def test_an_output_in_the_runs_folder_leaves_the_runs_own_report(trained, tmp_path, capsys):
    run = shutil.copytree(trained / "run", tmp_path / "run")
    before = {path: path.read_bytes() for path in run.rglob("[!.]*.*")}  # the manifest grows
    assert "report-2.html" in evaluate(capsys, run, "--split", "train", "--output", run)[1]
    assert run / "report_curves" / "threshold.png" in before
    assert all(path.read_bytes() == content for path, content in before.items())


def test_a_dataset_key_changes_how_the_labels_are_read(trained, capsys):
    words = trained / "run", "--data", trained / "data", "--split", "train"
    scores, _ = evaluate(capsys, *words, "dataloader.dataset.classes={disc: star, triangle: star}")
    assert scores["bbox/AP-disc"] is None is scores["bbox/AP-triangle"] and scores["bbox/AP-star"] == scores["bbox/AP"]


def test_a_recall_is_taken_from_validation_and_measured_again_where_the_weights_have_no_record(trained, capsys):
    run = trained / "run"
    most = memdet.Detector.load(run, weights="final").summary.sweep["recall"][0]
    stored, _ = evaluate(capsys, run, "--weights=final", "--recall", most)
    assert stored["operating_point"]["recall"] == most > 0

    # The last checkpoint has the final weights. Its threshold is not chosen on the images that are scored.
    measured, _ = evaluate(capsys, run, "--weights=last", "--recall", most, "--split=train")
    assert measured["operating_point"]["threshold"] == stored["operating_point"]["threshold"]

    by_class = evaluate(capsys, run, "--weights=final", "--threshold=0.001,disc=1")[0]["by_class"]
    assert by_class["disc"] == {"threshold": 1, "precision": None, "recall": 0}
    assert by_class["star"]["threshold"] == 0.001
