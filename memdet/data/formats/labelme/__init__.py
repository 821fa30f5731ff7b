"""The JSON of LabelMe and of X-AnyLabeling: one file for each image."""
