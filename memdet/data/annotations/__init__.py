"""Labels in memory: records, masks and their encodings."""
