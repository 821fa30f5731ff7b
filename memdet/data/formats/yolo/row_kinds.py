"""Telling what a YOLO dataset's longer rows are.

A row of more than four coordinates is usually a polygon. But it may also be an oriented box, a box with keypoints, or
several boxes whose line breaks are missing. No single row can tell, but what all rows have in common does.
"""

from dataclasses import dataclass, field

from memdet.data.formats.shared.collector import Collector, ImageEntry
from memdet.data.formats.yolo import rows

Place = tuple[str, str]  # a file, and the line in it

ENOUGH_TO_JUDGE = 3  # rows, before a likeness between all of them is more than chance
LEAST_RECTANGULAR_SHARE = 0.9  # of the rows of an oriented dataset
USUAL_SIDE = 1000  # in pixels, for an image that is missing


@dataclass
class RowKinds:
    """Sees every row of a dataset, and then says what they are."""

    row_lengths: set[int] = field(default_factory=set)
    last_row: Place = ("", "")
    could_all_be_keypoints: bool = True
    could_all_be_joined: bool = True
    glued_rows: int = 0
    first_joined_row: Place | None = None
    # Of the rows with four points:
    rectangles: int = 0
    turned_rectangles: int = 0
    other_quadrilaterals: int = 0

    def see(self, values: list[float], line: str, is_only_line: bool, image: ImageEntry, place: Place) -> None:
        self.row_lengths.add(len(values))
        self.last_row = place
        if self.could_all_be_keypoints:
            self.could_all_be_keypoints = rows.could_be_keypoints(values)
        if self.could_all_be_joined and len(values) > 4:
            self._see_if_joined(values, line, is_only_line, place)
        if len(values) == 8:
            self._see_four_points(values, image)

    @property
    def have_four_points(self) -> bool:
        """Whether every row that is not a plain box has four points."""
        return self.row_lengths - {4} == {8}

    @property
    def look_like_oriented_boxes(self) -> bool:
        """Whether nearly all rows of points are rectangles, and some of these are turned."""
        judged = self.rectangles + self.other_quadrilaterals
        are_rectangles = self.rectangles >= LEAST_RECTANGULAR_SHARE * judged
        return self.have_four_points and self.turned_rectangles > 0 and are_rectangles

    def report_if_not_polygons(self, collector: Collector) -> None:
        if self.could_all_be_joined and self.first_joined_row:
            path, line = self.first_joined_row
            finding = "every polygon, like this, looks like boxes with no line breaks"
        elif self.could_all_be_keypoints and len(self.row_lengths) == 1 and collector.object_count >= ENOUGH_TO_JUDGE:
            path, line = self.last_row
            finding = "every row is a box followed by points inside it: keypoints"
        else:
            return
        collector.report_unless_named(path, finding, "yolo", "read the rows as polygons", line)

    def _see_if_joined(self, values: list[float], line: str, is_only_line: bool, place: Place) -> None:
        is_spaced = rows.could_be_spaced_boxes(values)
        is_glued = is_only_line and rows.could_be_glued_boxes(values)
        self.could_all_be_joined = is_spaced or is_glued
        if is_glued:
            self.glued_rows += 1
        glued_rows_vary = self.glued_rows >= ENOUGH_TO_JUDGE and len(self.row_lengths) > 1
        if self.first_joined_row is None and (is_spaced or glued_rows_vary or rows.has_glued_digits(line)):
            self.first_joined_row = place

    def _see_four_points(self, values: list[float], image: ImageEntry) -> None:
        if rows.is_parallelogram(values, image.width or USUAL_SIDE, image.height or USUAL_SIDE):
            self.rectangles += 1
            if not rows.is_upright(values):
                self.turned_rectangles += 1
        elif not rows.touches_edge(values):
            self.other_quadrilaterals += 1
