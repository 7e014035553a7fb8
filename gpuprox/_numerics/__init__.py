"""Array code that measures, statistics and features share."""
