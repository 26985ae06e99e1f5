"""The one exception that users are meant to read, and the one of torch's that they can mend."""


class SBAError(ValueError):
    """Something the user can put right. The message names the cause and the remedy."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the device ran out of memory. A Mac, cuBLAS and cuDNN raise a RuntimeError."""
    signs = "out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED"
    said = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return said or type(error).__name__ == "OutOfMemoryError"
