"""Fit the time predictor's constants to timm's published step times, and report its error on networks left out.

    python benchmarks/fit_times.py FOLDER            report, with each family of networks left out of the fit in turn
    python benchmarks/fit_times.py FOLDER --write    also fit to all rows, and write memdet/timing/fitted.json

FOLDER holds timm's results/benchmark-*.csv. The first run traces every network, which takes some minutes and needs
timm. The traces are then kept in --cache; delete that after a change to memdet/memory/trace.
"""

import argparse
import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import get_args

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares
from scipy.sparse import csr_array
from timm_times import Row, read_rows, traced_rows

from memdet.files import cache_folder, write_text
from memdet.memory.operations import Operation
from memdet.timing.cards import Generation, rates_of
from memdet.timing.constants import FITTED_PATH, assemble
from memdet.timing.estimate import CARD_RANGE
from memdet.timing.pricing import Demands

Numbers = dict[str, dict[str, float]]  # as in fitted.json
Values = NDArray[np.float64]

ALL_CARDS = "all cards"
# Where the fit starts, and where a constant stays if no row bears on it. `assemble` says what each means.
SHARED_GUESSES = {
    "cycles: product": 0.1,
    "cycles: convolution": 0.1,
    "cycles: flash attention": 0.1,
    "cycles: efficient attention": 0.2,
    "cycles: depthwise": 0.08,
    "cycles: depthwise, channels last": 0.05,
    "cycles: strided": 0.5,
    "cycles: transposing": 1.0,
    "cycles: rows": 200.0,
    "cycles: reduction": 0.4,
    "cycles: pooling": 0.5,
}
GENERATION_GUESSES = {
    "memory": 0.85,
    "product": 0.9,
    "convolution": 0.85,
    "flash attention": 0.85,
    "efficient attention": 0.6,
}
GUESSES: Numbers = {ALL_CARDS: SHARED_GUESSES, **dict.fromkeys(get_args(Generation), GENERATION_GUESSES)}
# A constant that is e times its guess costs as much as a row whose error is this.
GUESS_WEIGHT = {ALL_CARDS: 0.3, "generation": 1.0}
OUTLIER_ERROR = 0.1  # beyond which a row's pull stops growing
# No memory beats its peak. Arithmetic can, since cards run up to a tenth above their boost clock.
HIGHEST = {"memory": 1.0, **dict.fromkeys(GENERATION_GUESSES.keys() - {"memory"}, 1.1)}


class Measurements:
    """Rows and their operations, arranged so that all can be priced at once."""

    def __init__(self, traced: dict[Row, Counter[Operation]]) -> None:
        self.rows = list(traced)
        self.seconds = np.array([row.seconds for row in self.rows])
        self.roofline = np.array([roofline_seconds(traced[row], row.card) for row in self.rows])
        self._cards = []
        for card in sorted({row.card for row in self.rows}):
            places: dict[Operation, int] = {}
            entries = []
            for index, row in enumerate(self.rows):
                if row.card == card:
                    entries += [(n, index, places.setdefault(each, len(places))) for each, n in traced[row].items()]
            counts, row_indices, columns = zip(*entries, strict=True)
            table = csr_array((counts, (row_indices, columns)), shape=(len(self.rows), len(places)))
            rates = rates_of(card)
            self._cards.append((rates.generation, table, Demands.of(list(places), rates)))

    def predicted(self, numbers: Numbers) -> Values:
        """Return each row's time on the card. These batches are so large that the host never limits them."""
        seconds = np.zeros(len(self.rows))
        for generation, table, demands in self._cards:
            seconds += table @ demands.seconds(assemble(numbers[ALL_CARDS], numbers[generation]))
        return seconds


def roofline_seconds(operations: Counter[Operation], card: str) -> float:
    """The plain roofline: each operator takes the larger of FLOPs over the peak rate and bytes over the bandwidth."""
    rates = rates_of(card)
    seconds = 0.0
    for operation, count in operations.items():
        flops = sum(product.flops for product in operation.products)
        peak_flops = rates.half_flops if operation.element_bytes == 2 else rates.fp32_flops
        seconds += count * max(flops / peak_flops, operation.moved_bytes / rates.bytes_per_second)
    return seconds


def fit(measurements: Measurements, is_used: NDArray[np.bool_]) -> Numbers:
    """Minimise the logarithm of predicted over measured time on the rows that are used."""
    names = [(group, name) for group, guesses in GUESSES.items() for name in guesses]
    guesses = np.log([GUESSES[group][name] for group, name in names])
    highest = np.log([HIGHEST.get(name, np.inf) for _, name in names])
    guess_weights = np.array([GUESS_WEIGHT.get(group, GUESS_WEIGHT["generation"]) for group, _ in names])

    def numbers_of(logarithms: Values) -> Numbers:
        numbers: Numbers = defaultdict(dict)
        for (group, name), value in zip(names, np.exp(logarithms).tolist(), strict=True):
            numbers[group][name] = value
        return numbers

    def residuals(logarithms: Values) -> Values:
        errors = np.log(measurements.predicted(numbers_of(logarithms)) / measurements.seconds)
        return np.concatenate([errors[is_used], guess_weights * (logarithms - guesses)])

    found = least_squares(
        residuals, guesses, bounds=(-np.inf, highest), loss="soft_l1", f_scale=OUTLIER_ERROR, ftol=1e-4
    )
    return numbers_of(found.x)


def predicted_when_left_out(measurements: Measurements) -> Values:
    """Predict each family of networks by constants that were fitted without it."""
    families = np.array([row.family for row in measurements.rows])
    seconds = np.zeros(len(families))
    for family in np.unique(families):
        is_own = families == family
        seconds[is_own] = measurements.predicted(fit(measurements, ~is_own))[is_own]
    return seconds


def report(measurements: Measurements, predicted: Values) -> None:
    rows = measurements.rows
    low, high = CARD_RANGE
    errors = np.abs(predicted / measurements.seconds - 1)
    roofline_errors = np.abs(measurements.roofline / measurements.seconds - 1)
    is_inside = (low * predicted <= measurements.seconds) & (measurements.seconds <= high * predicted)
    groupings = (
        [row.card for row in rows],
        [f"{row.card}, {'training' if row.training else 'inference'}" for row in rows],
        [row.family for row in rows],
    )
    print(f"{'':<22}rows  median error  inside the range  roofline's error  predicted / measured")
    for labels in map(np.array, groupings):
        for label in np.unique(labels):
            own = labels == label
            print(
                f"{label:<22}{own.sum():>4}{np.median(errors[own]):>14.1%}{is_inside[own].mean():>18.1%}"
                f"{np.median(roofline_errors[own]):>18.1%}{np.median((predicted / measurements.seconds)[own]):>22.2f}"
            )
        print()


def write(numbers: Numbers) -> None:
    rounded = {}
    for group, values in numbers.items():
        rounded[group] = {name: float(f"{value:.3g}") for name, value in values.items()}
    write_text(FITTED_PATH, json.dumps(rounded, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cache", type=Path, default=cache_folder() / "timm-traces")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    rows = read_rows(options.folder)
    if not rows:
        parser.error(f"{options.folder} holds no benchmark-*-amp-*.csv of timm's.")
    measurements = Measurements(traced_rows(rows, options.cache))
    print(
        f"{len(measurements.rows)} of {len(rows)} rows. The rest are second names, or networks that timm has changed."
    )
    print("Each family predicted by a fit to the others:")
    report(measurements, predicted_when_left_out(measurements))
    if options.write:
        numbers = fit(measurements, np.ones(len(measurements.rows), bool))
        print("Fitted to all rows:")
        report(measurements, measurements.predicted(numbers))
        write(numbers)


if __name__ == "__main__":
    main()
