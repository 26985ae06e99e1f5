"""The one exception that users are meant to read."""


class SBAError(ValueError):
    """Something the user can put right. The message names the cause and the remedy."""
