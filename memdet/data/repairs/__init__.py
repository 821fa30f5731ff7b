"""From labels as they were read to records: the repairs that are the same for every format."""
