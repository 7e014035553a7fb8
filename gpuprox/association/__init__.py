"""Statistics between variables, which are the columns of a matrix.

A public function reads its arguments into a `ColumnCall`, and hands that a `Statistic`. The statistic says how to
prepare a block of columns, how to measure two prepared blocks, and how many bytes each step takes. One walk then
covers the matrix with tiles that fit in `memory`: to fill a result, to find the top pairs, or within a Dask task.
"""
