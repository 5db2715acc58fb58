"""The worker process, which keeps models loaded between commands."""
