"""Oriented boxes for tests, made by shapely and so independently of memdet."""

import numpy as np
import shapely
from hypothesis import strategies as st
from shapely import affinity


def rectangle(x, y, width, height, degrees):
    """The (4, 2) corners of a box that is turned clockwise on the screen about its centre."""
    upright = shapely.Polygon(np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * (width / 2, height / 2) + (x, y))
    return np.array(affinity.rotate(upright, degrees, (x, y)).exterior.coords[:4])


def annotation(corners, class_id=0, **more):
    return {"category_id": class_id, "bbox": [*corners.min(0), *corners.max(0)], "corners": corners.tolist(), **more}


def gap(corners, others):
    """How far the corners of two boxes are from each other's, in any order."""
    return shapely.hausdorff_distance(shapely.MultiPoint(corners), shapely.MultiPoint(others))


angles = st.sampled_from([0, 45, 90, 180]) | st.floats(-180, 180)
rectangles = st.builds(rectangle, st.floats(-10, 70), st.floats(-10, 50), st.floats(1, 80), st.floats(1, 80), angles)
