"""What the benchmarks have in common: tracks, the peer, timing and tables."""
