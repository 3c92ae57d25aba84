"""Makes the records of published releases. `make records` runs it, and a check never does."""
