"""The only importer of detectron2."""
