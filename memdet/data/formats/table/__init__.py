"""CSV tables with one box in each row."""
