"""Writes the chains of hooks into docs/architecture.md."""

from pathlib import Path

from maintenance.chains import MARK, render_chains

if __name__ == "__main__":
    page = Path(__file__).resolve().parent.parent / "docs" / "architecture.md"
    page.write_text(page.read_text(encoding="utf-8").partition(MARK)[0] + MARK + render_chains(), encoding="utf-8")
