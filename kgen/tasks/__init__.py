"""One module per task: its job, planning and execution. Only execution imports torch."""
