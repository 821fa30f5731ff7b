"""Writing a whole dataset in another format: its labels, its images and its splits."""
