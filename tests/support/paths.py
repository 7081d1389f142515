"""Directories that tests read."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
SHARED_DIRECTORY = ROOT.parent / "shared"
