"""The built-in checks: pure functions from facts to findings, loaded through the same entry points as any plugin."""
