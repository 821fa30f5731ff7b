"""From a record to an augmented training image."""
