"""The parts that exports are put together from."""
