"""The built-in checks: pure functions from facts to findings, loaded through the same entry points as any plugin.

Its modules import each other relatively, since the doctor loads this package under another name.
"""
