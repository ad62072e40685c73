"""Writes the generated pages of docs/reference. With `--check` it only fails if one is stale."""

import argparse
import sys
from pathlib import Path

from scripts.docs import api_page, commands_page, limits_page, settings_page

REFERENCE = Path(__file__).resolve().parents[2] / "docs/reference"
PAGES = {"api": api_page, "commands": commands_page, "limits": limits_page, "settings": settings_page}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    is_check = parser.parse_args().check

    stale = []
    for name, module in PAGES.items():
        path = REFERENCE / f"{name}.md"
        text = f"<!-- `make docs` writes this page with scripts/docs/{name}_page.py. -->\n\n{module.page()}"
        if not is_check:
            path.write_text(text, encoding="utf-8")
        elif not path.exists() or path.read_text(encoding="utf-8") != text:
            stale.append(path.name)
    if stale:
        sys.exit(f"Stale in docs/reference: {', '.join(stale)}. Run `make docs`.")


if __name__ == "__main__":
    main()
