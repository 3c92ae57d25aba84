"""How the stages tell a waiting user what they are doing, and ask before a large download."""

ASK_ABOVE_BYTES = 10 * 10**9


class Progress:
    """A listener that shows nothing and has nobody to ask. A front end overrides what it needs."""

    def step(self, text: str) -> None:
        """Shows that a new piece of work has begun."""

    def transferred(self, done: int, total: int) -> None:
        """Shows how many bytes of the current step's download have arrived."""

    def confirms_download(self, total: int) -> bool:
        """Asks the user about a large download."""
        return False

    def allows_download(self, total: int) -> bool:
        return total <= ASK_ABOVE_BYTES or self.confirms_download(total)


class Quiet(Progress):
    """A listener for work that repeats what was already shown. It hides the steps, and still asks."""

    def __init__(self, shown: Progress) -> None:
        self._shown = shown

    def confirms_download(self, total: int) -> bool:
        return self._shown.allows_download(total)
