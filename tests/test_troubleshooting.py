"""Every message that docs/troubleshooting.md quotes in a heading still occurs in the source."""

import ast
import importlib.util
import re
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs/troubleshooting.md"
PACKAGES = ["eagerly", "eagerly_server", "eagerly_coordination", "eagerly_core"]


def string_literals(source):
    """Yield the text of each string in the source, except for docstrings. An f-string's fields become `{}`."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            yield node.value


def occurs(quotation, literals):
    """Tell whether one literal contains the quotation, in which `...` stands for any text."""
    pattern = re.compile(".*".join(re.escape(piece.strip()) for piece in quotation.split("...")))
    return any(map(pattern.search, literals))


def test_every_quoted_message_occurs_in_the_source():
    folders = [Path(importlib.util.find_spec(package).origin).parent for package in PACKAGES]
    literals = {
        text for folder in folders for path in folder.rglob("*.py") for text in string_literals(path.read_text())
    }
    headings = re.findall(r"^### .*", PAGE.read_text(), re.MULTILINE)
    quotations = re.findall(r"`(.+?)`", "\n".join(headings))
    assert len(quotations) >= len(headings) > 0
    assert [quotation for quotation in quotations if not occurs(quotation, literals)] == []


def test_a_quotation_must_match_one_message_and_not_a_docstring():
    literals = list(string_literals('"""The key is gone."""\nfail(f"The key {key} " "exists.", "Delete it.")'))
    assert occurs("The key ... exists", literals)
    assert not occurs("The key ... Delete it", literals)
    assert not occurs("is gone", literals)
