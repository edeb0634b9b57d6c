"""The fine-tuning tasks, one file each."""
