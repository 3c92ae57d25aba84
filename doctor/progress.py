"""How the stages tell a waiting user what they are doing."""


class Progress:
    """Says nothing and agrees to everything. A front end overrides what it needs."""

    def step(self, text: str) -> None:
        """A new piece of work has begun."""

    def transferred(self, done: int, total: int) -> None:
        """Bytes of the current step's download."""

    def allows_download(self, total: int) -> bool:
        return True
