"""The fine-tuning tasks, one to a file. Reading a set needs no torch, so a task imports it where it trains."""
