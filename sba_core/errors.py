"""The one exception that users are meant to read, and the one of torch's that they can mend."""


class SBAError(ValueError):
    """Something the user can put right. The message names the cause and the remedy."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the device ran out of memory. On a Mac, torch raises a plain RuntimeError."""
    said = isinstance(error, RuntimeError) and "out of memory" in str(error)
    return said or type(error).__name__ == "OutOfMemoryError"
