"""The hardware that would serve a model: what-ifs over the table of cards, from one observation."""
