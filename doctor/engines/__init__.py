"""One package for each engine, and the kit that they are built from. docs/writing-an-engine.md shows one."""
