"""Trace a measure into a graph, and compose the programs that backends run."""
