"""The tests of this folder run on a real card, or on a simulated one: `pytest -m cuda --simulated-card 3060`.

pytest may read this file before the simulated card is installed, so torch is imported only within the fixtures.
"""

import gc
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import simulated_card

import memdet

TESTS = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def device(monkeypatch, no_report):
    import torch

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # so that fp32 can be compared closely
    gc.collect()
    torch.cuda.empty_cache()
    return torch.device("cuda", 0)


@pytest.fixture(scope="session")
def simulated():
    """The simulated card, or None on a real one."""
    return simulated_card.installed()


@pytest.fixture(scope="session")
def without_values(simulated):
    """For a block whose values do not matter: a simulated card then runs a full-size step in a second."""
    return simulated.without_values if simulated else nullcontext


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    import tiny

    return tiny.scenes(tmp_path_factory.mktemp("data"), train=8)


@pytest.fixture(scope="session")
def selection(data, tmp_path_factory):
    """Gives the keywords of `memdet.train` for a tiny run on the card, in a new folder."""
    import tiny

    def select(kind, name, overrides, batch_size=2):
        common = {
            "train.device": "cuda",
            "train.attention": "folded",  # Triton's interpreter is slow, so its kernel has tests of its own
            "train.log_period": 1,
            "dataloader.train.num_workers": 0,
        }
        folder = tmp_path_factory.mktemp(name) / "run"
        return tiny.selection(kind, data, folder, common | overrides, batch_size=batch_size)

    return select


@pytest.fixture(scope="session")
def trained(selection, without_values):
    """Gives a finished tiny run. Tests that ask for the same one share it, and must not change it.

    Unless it is `planned`, it goes without a memory plan, which would take most of its time.
    """
    runs = {}

    def train(kind, overrides, planned=False):
        key = kind, frozenset(overrides.items()), planned
        if key not in runs:
            is_on_the_cpu = overrides.get("train.device") == "cpu"
            with pytest.MonkeyPatch.context() as patch, without_values() if is_on_the_cpu else nullcontext():
                if not planned:
                    patch.setattr("memdet.planner.driver._plan_of_run", lambda *_, **__: None)
                runs[key] = memdet.train(**selection(kind, kind, overrides))
        return runs[key]

    return train


@pytest.fixture(scope="session")
def run_on_card(pytestconfig):
    """Gives a function that runs a memdet command or a .py file in a new process, and returns what it printed.

    `simulator_flags`, such as `--dry`, are left out on a real card.
    """

    def run(*command, simulator_flags=(), status=0, environment=None):
        if card := pytestconfig.getoption("simulated_card"):
            start = ["-m", "simulated_card", "--card", card, *simulator_flags]
        else:
            start = [] if str(command[0]).endswith(".py") else ["-m", "memdet"]
        variables = os.environ | (environment or {})
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TESTS), variables.get("PYTHONPATH")]))
        words = [sys.executable, *map(str, (*start, *command))]
        done = subprocess.run(words, env=variables, capture_output=True, encoding="utf-8", timeout=1200)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run
