"""Finds, downloads, describes and loads models."""

import os

# Without this, huggingface_hub reports which other packages are installed. It reads the variable on first import.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
