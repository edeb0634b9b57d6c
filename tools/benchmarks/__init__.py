"""Each module outside `shared/` is a benchmark with a `main()`. Its docstring's first line is its summary."""
