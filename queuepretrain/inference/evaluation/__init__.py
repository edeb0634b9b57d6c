"""Scoring a loaded model: overall, by group, against another, and as a page."""
