"""Arrays and tables, checked and converted once, at the door."""
