"""A frozen teacher: loading it, its one pass over the data, and what a run keeps of it."""
