"""Finding the copies of an image, also resized or saved again, without comparing all pairs.

A k-d tree proposes a fixed number of candidates for each image, so the work does not grow with the number of images
that resemble each other, as all from a fixed camera do. Each candidate is then compared cell by cell: in a copy no
cell differs by more than resizing and compression explain, while in another scene the cells of some object do.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from memdet.data.annotations.records import Indices, Records, starts_of
from memdet.data.images.thumbnails import COLOUR_SIDE, GREY_SIDE, Thumbnail

Pairs = NDArray[np.int64]  # (pairs, 2) indices of images
Floats = NDArray[np.float32]

DIMENSIONS = 8  # of the search by pixels. With many more, a k-d tree would visit every image.
CANDIDATES_BY_PIXELS = 5
CANDIDATES_BY_BOXES = 3
SEARCHES = 3
ROWS_AT_ONCE = 2048
# What a copy may differ by. `benchmarks/data.py copies` tries these on copies and on different photos.
CONTRAST_SHARE = 0.25  # over the whole thumbnail, of its standard deviation
EDGE_SHARE = 0.25  # in one cell, of the range of the greys around it, since resizing moves edges a little
LEAST_NOISE, MOST_NOISE = 4, 12  # in one cell, in greys: the fewer pixels a cell averages, the more noise is left
BOXES_KEPT = 8  # of each image, the smallest
TINY_SIDE = 3 / GREY_SIDE  # as a share of the image. A smaller object may leave no trace in a thumbnail.
NOT_DECODED = Thumbnail(grey=bytes(GREY_SIDE**2), colour=bytes(2 * COLOUR_SIDE**2), short_side=1, digest=b"")


@dataclass(frozen=True, eq=False)
class Looks:
    """What some images look like, as arrays over them."""

    grey: NDArray[np.uint8]  # (images, GREY_SIDE, GREY_SIDE)
    colour: NDArray[np.uint8]  # (images, values)
    short_sides: Indices
    boxes: Floats  # (images, BOXES_KEPT, 4) the smallest ones' centre and size, as shares of the image; else NaN
    pixel_ids: Indices  # equal for images with the same pixels
    is_seen: NDArray[np.bool_]  # False for an image that was not decoded, which is like its own file alone

    @classmethod
    def of(cls, parts: Sequence[Records], thumbnails: Mapping[str, Thumbnail]) -> "Looks":
        """Number the images of all `parts` end to end."""
        paths = [path for records in parts for path in records.file_names]
        in_order = [thumbnails.get(path, NOT_DECODED) for path in paths]
        id_by_content: dict[bytes | str, int] = {}
        pixel_ids = []
        for thumbnail, path in zip(in_order, paths, strict=True):
            content = thumbnail.digest or path
            pixel_ids.append(id_by_content.setdefault(content, len(id_by_content)))
        grey = np.frombuffer(b"".join(each.grey for each in in_order), np.uint8)
        colour = np.frombuffer(b"".join(each.colour for each in in_order), np.uint8)
        return cls(
            grey=grey.reshape(-1, GREY_SIDE, GREY_SIDE),
            colour=colour.reshape(-1, 2 * COLOUR_SIDE**2),
            short_sides=np.array([each.short_side for each in in_order]),
            boxes=np.concatenate([_smallest_boxes(records) for records in parts]),
            pixel_ids=np.array(pixel_ids),
            is_seen=np.array([each is not NOT_DECODED for each in in_order]),
        )

    def __len__(self) -> int:
        return len(self.grey)

    @cached_property
    def pixel_points(self) -> Floats:
        """(images, DIMENSIONS) a random projection of the thumbnails, which roughly keeps their distances."""
        # Sums of whole numbers this small are exact, so every machine finds the same neighbours. RandomState's
        # draws are the same in every release of NumPy.
        signs = np.random.RandomState(0).choice([-1, 1], (GREY_SIDE**2, DIMENSIONS)).astype(np.float32)
        rows = self.grey.reshape(len(self), -1)
        return np.concatenate([rows[chunk] @ signs for chunk in chunks(len(self))])

    @cached_property
    def box_points(self) -> Floats:
        """(images, 4) the mean box, which tells images apart where their objects are too small for a thumbnail."""
        counts = np.isfinite(self.boxes).sum(1)
        return np.nansum(self.boxes, 1) / np.maximum(counts, 1)


def find_look_alikes(looks: Looks, images: Indices, among: Indices) -> Pairs:
    """Pair each of `images` with a few of those in `among` that look like it, if there are any."""
    images = images[looks.is_seen[images]]
    among = among[looks.is_seen[among]]
    if not len(images) or not len(among):
        return np.empty((0, 2), np.int64)
    by_pixels = _nearest(looks.pixel_points, images, among, CANDIDATES_BY_PIXELS)
    by_boxes = _nearest(looks.box_points, images, among, CANDIDATES_BY_BOXES)
    pairs = np.concatenate([by_pixels, by_boxes])
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    for test in (_are_near, _have_like_cells, _have_like_boxes):  # the cheapest first
        if not len(pairs):
            break
        passes = [test(looks, pairs[chunk, 0], pairs[chunk, 1]) for chunk in chunks(len(pairs))]
        pairs = pairs[np.concatenate(passes)]
    return np.unique(pairs, axis=0)


def group_look_alikes(looks: Looks) -> Indices:
    """Return a number for each image, which its copies share."""
    groups = looks.pixel_ids
    # An image with more copies than candidates may end in several groups, so one image of each is searched again.
    for _ in range(SEARCHES):
        _, firsts = np.unique(groups, return_index=True)
        pairs = find_look_alikes(looks, firsts, firsts)
        if not len(pairs):
            break
        groups = joined(groups, pairs)
    return groups


def joined(groups: Indices, pairs: Pairs) -> Indices:
    """Return each image's group, once the groups of the two images of each pair are one."""
    count = int(groups.max()) + 1
    first_groups, second_groups = groups[pairs].T
    links = coo_array((np.ones(len(pairs), bool), (first_groups, second_groups)), shape=(count, count))
    _, merged_groups = connected_components(links, directed=False)
    return merged_groups[groups].astype(np.int64)


def chunks(count: int) -> Iterator[slice]:
    return (slice(first, first + ROWS_AT_ONCE) for first in range(0, count, ROWS_AT_ONCE))


def _nearest(points: Floats, images: Indices, among: Indices, count: int) -> Pairs:
    """Pair each of `images` with the `count` images of `among` whose points lie nearest to its own."""
    # A tree cannot divide equal points, and would compare each with all of them.
    distinct, firsts = np.unique(points[among], axis=0, return_index=True)
    ranks = list(range(1, min(count, len(distinct)) + 1))
    # `eps` accepts a neighbour up to three times as far as the true one. A copy is far nearer than the rest.
    _, found = KDTree(distinct).query(points[images], ranks, eps=2)
    return np.column_stack([np.repeat(images, len(ranks)), among[firsts[found.ravel()]]])


def _are_near(looks: Looks, first: Indices, second: Indices) -> NDArray[np.bool_]:
    """Say which pairs differ little over the whole thumbnail.

    The limit is relative to the contrast, since two dark or plain images differ by little even if they are unrelated.
    """
    ours = looks.grey[first].reshape(len(first), -1).astype(np.int32)  # (pairs, cells)
    theirs = looks.grey[second].reshape(len(first), -1)
    cells = ours.shape[1]
    differences = ours - theirs
    mean_square = np.einsum("pc,pc->p", differences, differences) / cells
    variance = np.einsum("pc,pc->p", ours, ours) / cells - (ours.sum(1) / cells) ** 2
    return mean_square <= CONTRAST_SHARE**2 * variance


def _have_like_cells(looks: Looks, first: Indices, second: Indices) -> NDArray[np.bool_]:
    """Say which pairs have no cell that differs by more than resizing and compression explain."""
    short_sides = np.minimum(looks.short_sides[first], looks.short_sides[second])
    pixels_per_cell = short_sides / GREY_SIDE
    noise = np.minimum(LEAST_NOISE + (MOST_NOISE - LEAST_NOISE) / pixels_per_cell, MOST_NOISE)  # (pairs,)

    ours, theirs = looks.grey[first], looks.grey[second]  # (pairs, side, side)
    edges = np.minimum(_local_range(ours), _local_range(theirs))  # a new object's edges are in one image alone
    unexplained = _distance(ours, theirs) - np.float32(EDGE_SHARE) * edges
    colour_change = _distance(looks.colour[first], looks.colour[second]).max(1)
    return (unexplained.max((1, 2)) <= noise) & (colour_change <= 2 * noise)


def _have_like_boxes(looks: Looks, first: Indices, second: Indices) -> NDArray[np.bool_]:
    """Where objects are too small for a thumbnail, their labels say whether the scene is the same."""
    ours, theirs = looks.boxes[first], looks.boxes[second]  # (pairs, boxes, 4)
    offsets = np.abs(ours[:, :, None, :2] - theirs[:, None, :, :2])  # (pairs, boxes, boxes, 2)
    reach = np.maximum(ours[:, :, None, 2:], theirs[:, None, :, 2:]) / 2
    coincide = (offsets <= reach).all(3)
    is_matched = np.concatenate([coincide.any(2), coincide.any(1)], 1)  # (pairs, 2 * boxes)
    sizes = np.concatenate([ours, theirs], 1)[..., 2:]  # (pairs, 2 * boxes, 2)
    is_tiny = sizes.min(2) < TINY_SIDE
    # Half of the tiny boxes must match, and not all, since a copy may have been labelled a second time.
    return (is_tiny & is_matched).sum(1) >= (is_tiny & ~is_matched).sum(1)


def _distance(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return the absolute difference, without the wrapping that subtracting unsigned values brings."""
    return np.maximum(first, second) - np.minimum(first, second)


def _local_range(grey: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return the range of each cell and its eight neighbours."""
    padded = np.pad(grey, ((0, 0), (1, 1), (1, 1)), mode="edge")

    def over_neighbours(extreme: np.ufunc) -> NDArray[np.uint8]:
        rows = extreme(extreme(padded[:, :-2], padded[:, 1:-1]), padded[:, 2:])
        return extreme(extreme(rows[..., :-2], rows[..., 1:-1]), rows[..., 2:])

    return over_neighbours(np.maximum) - over_neighbours(np.minimum)


def _smallest_boxes(records: Records) -> Floats:
    """Return `Looks.boxes` for these images."""
    owners = records.owners
    corners = records.boxes.reshape(-1, 2, 2) / records.sizes[owners][:, None, ::-1]  # (objects, corner, x and y)
    centres = corners.mean(1)
    sizes = corners[:, 1] - corners[:, 0]
    order = np.lexsort((sizes.prod(1), owners))  # by image, and within it by area
    ranks = np.arange(len(owners)) - starts_of(records.object_counts)[owners]  # within the image, after sorting
    kept = ranks < BOXES_KEPT
    boxes = np.full((len(records), BOXES_KEPT, 4), np.nan, np.float32)
    boxes[owners[kept], ranks[kept]] = np.hstack([centres, sizes])[order][kept]
    return boxes
