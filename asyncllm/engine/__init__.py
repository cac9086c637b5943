"""The loop, the scheduler and the runner."""
