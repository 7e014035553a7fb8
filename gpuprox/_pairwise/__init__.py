"""The driver. It fits a measure, prepares rows, and reduces their pairs a block at a time, on any backend.

ReferenceCache ─ Fit ─ Preparer           one of each for a backend and precision
      │
Comparison.run(collector)                 the one loop over blocks of x and of y
      │
Collector.reduce ─ pruning ─ backend.run(job, reduction)
"""
