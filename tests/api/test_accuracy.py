"""A short run on real photos. The other tests show that the parts are right, and this one that the recipe learns."""

import pytest

import memdet


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.hub
def test_vitdet_s_learns_blood_cells_in_a_short_run(real_data, tmp_path):
    overrides = {"train.image_size": 192, "train.max_iter": 150, "train.eval_period": 0, "train.device": "cpu"}

    run = memdet.train("vitdet_s", data=real_data / "bccd", output=tmp_path, overrides=overrides)

    # Seeds give an AP of about 40, so a run under these floors has a fault, and not bad luck.
    assert run.scores["bbox/AP"] > 30
    assert run.scores["bbox/AP50"] > 60
