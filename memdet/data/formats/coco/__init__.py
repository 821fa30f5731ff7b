"""COCO JSON, in the layouts of COCO itself, Roboflow, CVAT and Label Studio."""
