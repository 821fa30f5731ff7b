"""The stream of training batches, of whole images or of tiles."""
