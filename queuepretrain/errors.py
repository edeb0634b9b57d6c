"""The errors that the command line reports without a traceback."""


class UserError(Exception):
    """A mistake in the settings or the data. The message names the cause."""


class ImageError(UserError):
    """An image that is missing or cannot be decoded."""


class NoCaptionsError(UserError):
    """A data set without captions, which may still have class labels."""


class TrainingDivergedError(Exception):
    """The loss stayed NaN, or the embeddings collapsed."""

    exit_code = 3


class TrainingInterrupted(SystemExit):
    """A signal stopped training after a checkpoint was written. The code is the shell's 128 + signal."""
