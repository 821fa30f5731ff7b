"""The label formats. Each has a module or a package here, and a line in `registry.py`.

`shared/` holds what they have in common. docs/architecture.md explains how to add a format.
"""

from memdet.data.formats.reading import read_path as read_path
