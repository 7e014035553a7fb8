"""Programs as ordinary array operations, in any array-API library."""
