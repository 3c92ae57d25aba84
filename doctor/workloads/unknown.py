"""A value that only running something could tell."""


class Unknown(str):
    """It stands in a command as it was written, and matters only if it reaches a server."""

    problem: str  # completes "The shell line ..."

    def __new__(cls, written: str, problem: str) -> "Unknown":
        word = super().__new__(cls, written)
        word.problem = problem
        return word
