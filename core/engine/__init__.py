"""The step loop: the scheduler chooses, a runner runs, the scheduler records."""
