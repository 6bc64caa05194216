"""Encoding and counting whole data sets, in order and in constant memory.

`job.py` runs the stages and sums up. `inputs.py` finds and opens the files, and `readers.py` and
`tables.py` cut them into batches of records. A worker of the pool then finds each record's shape in
`records.py` and `turns.py`, and its ids in `rows.py` and `training.py`. `outputs.py` writes the
rows.
"""
