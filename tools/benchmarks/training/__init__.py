"""The speed and the worth of pretraining and fine-tuning."""
