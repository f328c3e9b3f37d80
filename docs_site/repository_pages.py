"""MkDocs hooks that bring the README, and the files outside docs/ that pages link to, into the site.

Pages use relative links that work on GitHub, such as `../examples/digits.py`. MkDocs sees only docs/, so each such
file or folder gets a generated page under source/ that shows its text, and the links are rewritten to point there.
"""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parent.parent

# The path in a Markdown link that has no scheme, without its anchor.
_RELATIVE_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add the README as the home page, and a page for each linked file or folder."""
    files.append(File.generated(config, "index.md", abs_src_path=str(ROOT / "README.md")))
    linked = {path for file in files.documentation_pages() for path in _linked_paths(file)}
    for path in sorted(linked):
        # A link to a missing file gets no page, so MkDocs reports it as broken.
        if _site_path(path).startswith("source/") and (ROOT / path).exists():
            files.append(File.generated(config, _site_path(path), content=_source_page(path)))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Rewrite the page's links from paths in the repository to paths in the site."""
    if page.file.abs_src_path is None:  # Generated pages have site paths already.
        return markdown
    folder = posixpath.dirname(page.file.src_uri) or "."
    return _RELATIVE_LINK.sub(
        lambda link: posixpath.relpath(_site_path(_repository_path(page.file, link[0])), folder), markdown
    )


def _linked_paths(file: File) -> Iterator[str]:
    if file.abs_src_path is not None:
        for link in _RELATIVE_LINK.findall(file.content_string):
            yield _repository_path(file, link)


def _repository_path(file: File, link: str) -> str:
    """Resolve a link in a file to a path from the repository's root."""
    return (Path(str(file.abs_src_path)).parent / link).resolve().relative_to(ROOT.resolve()).as_posix()


def _site_path(repository_path: str) -> str:
    if repository_path == "README.md":
        return "index.md"
    if repository_path.startswith("docs/"):
        return repository_path.removeprefix("docs/")
    return f"source/{repository_path}.md"


def _source_page(repository_path: str) -> str:
    """Return a Markdown page that shows a file, or each file that is directly in a folder."""
    path = ROOT / repository_path
    if path.is_file():
        return f"# {repository_path}\n\n{_code_block(path)}"
    sections = [f"## `{file.name}`\n\n{_code_block(file)}" for file in sorted(path.iterdir()) if file.is_file()]
    return "\n".join([f"# {repository_path}\n", *sections])


def _code_block(file: Path) -> str:
    return f"````{file.suffix.lstrip('.')}\n{file.read_text()}````\n"
