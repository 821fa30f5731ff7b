import importlib.util
import os
from pathlib import Path

import pytest
from simulated_card import pytest_plugin

from memdet.log import Collected, notes_to

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers already fill the cores


def pytest_addoption(pluginmanager):
    pluginmanager.register(pytest_plugin)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch  # here, so that OMP_NUM_THREADS is set first

        if not torch.cuda.is_available():
            pytest.skip(f"needs a GPU, and torch {torch.__version__} sees none")
    if item.get_closest_marker("detectron2_main") and not os.environ.get("MEMDET_DETECTRON2_SOURCE"):
        pytest.skip("set MEMDET_DETECTRON2_SOURCE to a checkout of detectron2's main branch")
    if item.get_closest_marker("detectron2") and importlib.util.find_spec("detectron2") is None:
        if os.environ.get("MEMDET_REQUIRE_DETECTRON2"):
            pytest.fail("detectron2 is required here, and is not installed")
        pytest.skip("needs detectron2: see environment.yml")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEMDET_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def same_examples_everywhere():
    """Hypothesis also draws constants from the checkout's imported modules, which vary with the tests run before."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hypothesis.internal.conjecture.providers.is_local_module_file", lambda _: False, raising=False)
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of public datasets that docs/development.md describes."""
    folder = os.environ.get("MEMDET_TEST_DATA")
    if not folder:
        pytest.skip("set MEMDET_TEST_DATA to the folder of real datasets")
    return Path(folder).resolve()


@pytest.fixture
def notes():
    """What memdet has logged for the user so far."""
    with notes_to(collected := Collected()):
        yield collected.notes


@pytest.fixture(scope="module")
def no_report():
    """Leave out the report's charts and pictures, which take most of a tiny run's time."""
    with pytest.MonkeyPatch.context() as patch:
        for method in ("write", "show_samples", "show_evaluation"):
            patch.setattr(f"memdet.report.Reporter.{method}", lambda *_, **__: None)
        yield
