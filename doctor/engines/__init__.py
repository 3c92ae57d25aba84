"""One package for each engine, and the kit that they are built from. docs/architecture.md says how to add one."""
