"""CVAT's own XML, which it calls "CVAT for images 1.1"."""
