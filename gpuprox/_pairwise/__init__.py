"""The driver: fit a measure, prepare rows, and reduce their pairs a block at a time."""
