"""The Python API, one file a verb. Heavy imports wait until the arguments have been checked."""
