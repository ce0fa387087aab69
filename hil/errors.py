"""A run that could not go on."""

from rtobs.base.errors import CheckFailed


class LinkError(CheckFailed):
    """`cause` is a word for scripts, and the message says what to do."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause
