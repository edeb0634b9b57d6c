"""For contributors: the benchmarks, and the writers of generated pages and stored test models."""
