"""One module per command group.

Commands import their dependencies when they run, so that `--help` starts quickly.
"""
