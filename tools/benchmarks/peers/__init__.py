"""The other toolkits, as the benchmarks run them."""
