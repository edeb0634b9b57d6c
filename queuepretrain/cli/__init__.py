"""Arguments in, results and errors out."""
