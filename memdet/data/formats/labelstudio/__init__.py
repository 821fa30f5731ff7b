"""Label Studio's JSON: a list of tasks, each with an image and its annotations."""
