"""The prefix cache, in RAM and on disk."""
