"""The parts of a pretraining loss. One training step sums them."""
