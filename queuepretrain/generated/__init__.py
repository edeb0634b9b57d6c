"""Generated scenes and a small text model: the data of the demo and the tests."""
