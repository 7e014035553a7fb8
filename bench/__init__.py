"""Side-by-side timings. Run `python -m bench --help` in a checkout."""
