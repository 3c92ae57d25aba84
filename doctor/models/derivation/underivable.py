"""The end of a derivation that would be a guess."""


class Underivable(Exception):
    """Says why a config alone does not tell what the weights are."""
