"""Writes docs/hook-chains.md from the chains of real engines."""

from maintenance.chains import PAGE, render_chains

if __name__ == "__main__":
    PAGE.write_text(render_chains(), encoding="utf-8")
