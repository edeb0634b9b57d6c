"""The verbs that look after data sets."""
