"""Faster routes to the libraries' own results. Each is tested against the plain path."""
