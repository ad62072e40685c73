"""A MkDocs hook that brings into the site the files outside docs/: the README and its like, and what pages link to.

Pages link to figures and source files by their paths in the repository, so that they also read well on a Git host. A
link to a file that does not exist is left as it is, and fails the strict build.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
TOP_LEVEL_PAGES = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")
LINKED_PATH = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")
# A browser would download these, and shows them only as .txt.
TEXT_SUFFIXES = (".py", ".yaml", ".cff")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    def add(path: Path) -> None:
        if files.get_file_from_path(_path_in_site(path)) is None:
            files.append(File.generated(config, _path_in_site(path), abs_src_path=str(path)))

    for name in TOP_LEVEL_PAGES:
        add(ROOT / name)
    for page in list(files.documentation_pages()):
        for link in LINKED_PATH.findall(page.content_string):
            if target := _linked_file(page, link):
                add(target)
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    def redirect(link: re.Match[str]) -> str:
        target = _linked_file(page.file, link[0])
        return os.path.relpath(_path_in_site(target), Path(page.file.src_uri).parent) if target else link[0]

    return LINKED_PATH.sub(redirect, markdown)


def _linked_file(page: File, link: str) -> Path | None:
    assert page.abs_src_path
    target = (Path(page.abs_src_path).parent / link).resolve()
    return target if target.is_file() else None


def _path_in_site(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    suffix = ".txt" if path.suffix in TEXT_SUFFIXES else ""
    return f"repository/{path.relative_to(ROOT).as_posix()}{suffix}"
