"""The two ways in which an image is not read."""

from doctor.errors import UsageError
from doctor.facts.stack import Image


class BadImage(UsageError):
    """A wrong reference, or an image that is damaged or unsafe to unpack."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"--image: {problem}")


class Unavailable(Exception):
    """An image that may be sound, but cannot be had now. The verdict is then `incomplete`."""

    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(reason)
        self.image = Image(trouble=reason, fix=fix)
