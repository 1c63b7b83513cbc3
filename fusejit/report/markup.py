"""Pieces of HTML. Text is escaped unless it is already `Html`."""

from __future__ import annotations

import html
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path


class Html(str):
    """Text that is markup already."""

    __slots__ = ()


def joined(parts: Iterable[str]) -> Html:
    return Html("".join(part if isinstance(part, Html) else html.escape(part) for part in parts))


def tag(name: str, *children: str, **attributes: object) -> Html:
    """`name` may carry classes, as in "div.note.small"."""
    name, *classes = name.split(".")
    given = {"class": " ".join(classes), **attributes} if classes else attributes
    listed = "".join(f' {key.replace("_", "-")}="{html.escape(str(value))}"' for key, value in given.items())
    return Html(f"<{name}{listed}>{joined(children)}</{name}>")


def section(title: str, *children: str, is_open: bool = False) -> Html:
    return tag("details", tag("summary", title), *children, **({"open": ""} if is_open else {}))


def table(rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> Html:
    head = [tag("tr", *[tag("th", cell) for cell in header])] if header else []
    return tag("table", *head, *[tag("tr", *[tag("td", cell) for cell in row]) for row in rows])


def page(*children: str) -> str:
    style = Path(__file__).with_name("style.css").read_text("utf-8")
    # Jupyter would otherwise typeset the dollar signs of PTX and of assembly as mathematics.
    return str(tag("div.fusejit.tex2jax_ignore.mathjax_ignore", tag("style", Html(style)), *children))


def highlighted(lines: Sequence[str], language: str) -> list[Html]:
    """Each line as markup, coloured if Pygments is installed, as it is wherever IPython is."""
    try:
        from pygments.lexers import get_lexer_by_name
        from pygments.token import Comment, Keyword, Name, Number, String
    except ImportError:
        return [joined([line]) for line in lines]
    classes = {Comment: "c", Keyword: "k", Name.Function: "k", Name.Builtin: "k", Number: "n", String: "s"}
    rows: list[list[str]] = [[]]
    for token, text in get_lexer_by_name(language, stripnl=False).get_tokens("\n".join(lines)):
        kind = next((name for family, name in classes.items() if token in family), None)
        for number, piece in enumerate(text.split("\n")):
            if number:
                rows.append([])
            rows[-1].append(tag(f"span.{kind}", piece) if kind and piece else piece)
    return [joined(row) for row in (rows + [[]] * len(lines))[: len(lines)]]


def listing(text: str, language: str, most_lines: int, whole: str) -> Html:
    """`whole` is the expression that gives all of a text which is cut short."""
    lines = text.splitlines()
    shown = Html("\n".join(highlighted(lines[:most_lines], language)))
    rest = f"… {len(lines) - most_lines:,} more lines: print({whole})"
    return joined([tag("pre", shown), tag("p.quiet", rest) if len(lines) > most_lines else ""])


def split_bar(forward: float, backward: float, largest: float, other: float = 0) -> Html:
    parts = [("span.bar.t0", forward), ("span.bar.backward", backward), ("span.bar", other)]
    return tag("span.split", *[tag(name, style=f"width: {x / largest:.1%}") for name, x in parts if x > 0])


def bars(amounts: Mapping[str, float], spell: Callable[[float], str]) -> Html:
    """A bar chart. The first bar is the one in colour."""
    largest = max(amounts.values()) or 1
    rows = []
    for number, (name, amount) in enumerate(amounts.items()):
        bar = tag("div.bar" if number else "div.bar.t0", style=f"width: {amount / largest:.1%}")
        rows.append([name, tag("div.track", bar), spell(amount)])
    return table(rows)
