"""The answer of `fit` as Python shows it: in print(), and in a notebook."""

from doctor.facts import Fit

COLUMNS = 100


class ReadableFit(Fit, frozen=True, kw_only=True):
    """A Fit that shows itself. It adds no field to the JSON, and loads rich only when one is shown."""

    def __str__(self) -> str:
        from doctor.report.formats.fit_terminal import as_text

        return as_text(self, COLUMNS).rstrip()

    def _repr_markdown_(self) -> str:
        from doctor.report.formats.fit_markdown import markdown

        return markdown(self)
