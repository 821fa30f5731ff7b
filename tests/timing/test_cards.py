import pytest

from memdet.errors import ConfigError
from memdet.memory.cards import find_card
from memdet.memory.catalog import KNOWN_CARDS
from memdet.timing.cards import rates_of, rates_of_installed
from memdet.units import MIB


@pytest.mark.parametrize(
    ("gpu", "half_tflops", "fp32_tflops"),
    # From NVIDIA's architecture whitepapers, for half precision with sums in fp32.
    [
        ("2080 Ti", 53.8, 13.4),
        ("3090", 71.2, 35.6),
        ("4080", 97.5, 48.7),
        ("4090", 165.2, 82.6),
        ("5090", 209.5, 104.8),
    ],
)
def test_rates_are_the_published_ones(gpu, half_tflops, fp32_tflops):
    rates = rates_of(gpu)
    assert (rates.half_flops / 1e12, rates.fp32_flops / 1e12) == pytest.approx((half_tflops, fp32_tflops), rel=0.005)


def test_every_card_of_the_catalog_has_its_own_rates():
    assert [rates_of(find_card(name).name).name for name in KNOWN_CARDS] == list(KNOWN_CARDS)


@pytest.mark.parametrize(
    ("gpu", "name", "stands_for"),
    [
        (12, "RTX 3060", "12 GB card"),
        ("11.5GB", "RTX 3060", "11.5 GB card"),
        ("24 GB card", "RTX 3090", "24 GB card"),
        (96, "A100", "96 GB card"),
        ("rtx3060 8gb", "RTX 3060 8 GB", None),  # which has a narrower bus
        ("RTX 4060 Ti 16GB", "RTX 4060 Ti", None),
    ],
)
def test_a_size_stands_for_a_common_card_and_a_sized_name_for_its_own_chip(gpu, name, stands_for):
    rates = rates_of(gpu)
    assert (rates.name, rates.stands_for) == (name, stands_for)


def test_an_installed_card_is_known_by_the_drivers_name_or_else_taken_for_the_nearest():
    assert rates_of_installed("NVIDIA GeForce RTX 3060", 7900 * MIB, (8, 6), 28).name == "RTX 3060 8 GB"
    assert rates_of_installed("NVIDIA A100-SXM4-80GB", 81050 * MIB, (8, 0), 108).name == "A100 80 GB"
    unknown = rates_of_installed("NVIDIA RTX A5000", 24000 * MIB, (8, 6), 64)
    assert (unknown.name, unknown.stands_for) == ("RTX 3080", "NVIDIA RTX A5000")


def test_a_card_from_before_tensor_cores_is_not_taken_for_one_that_has_them():
    assert rates_of_installed("NVIDIA GeForce GTX 1080 Ti", 11170 * MIB, (6, 1), 28).name == "GTX 1660 Ti"


def test_an_unknown_name_is_refused():
    with pytest.raises(ConfigError, match="Did you mean 'RTX 4090'"):
        rates_of("rtx 40900")
