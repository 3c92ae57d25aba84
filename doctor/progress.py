"""How the stages tell a waiting user what they are doing, and ask before a large download."""

ASK_ABOVE_BYTES = 10 * 10**9


class Progress:
    """Says nothing, and has nobody to ask. A front end overrides what it needs."""

    def step(self, text: str) -> None:
        """A new piece of work has begun."""

    def transferred(self, done: int, total: int) -> None:
        """Bytes of the current step's download."""

    def confirms_download(self, total: int) -> bool:
        """Asks the user about a large download."""
        return False

    def allows_download(self, total: int) -> bool:
        return total <= ASK_ABOVE_BYTES or self.confirms_download(total)


class Quiet(Progress):
    """Hides the steps of work that repeats what was already shown, and still asks."""

    def __init__(self, shown: Progress) -> None:
        self._shown = shown

    def confirms_download(self, total: int) -> bool:
        return self._shown.allows_download(total)
