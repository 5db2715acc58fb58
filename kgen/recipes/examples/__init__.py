"""Example recipes. The first line of each file describes what it demonstrates."""

from pathlib import Path


def load_examples() -> dict[str, str]:
    return {
        path.stem: path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.yaml"))
    }
