"""Running a frozen tower once over a data set, and keeping its features on disk."""
