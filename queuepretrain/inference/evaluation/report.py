"""One HTML file that needs nothing else: no script, no link and no request. Every text in it is escaped."""

import base64
import html
import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from queuepretrain.data.clips import preview
from queuepretrain.data.refs import ImageFile
from queuepretrain.errors import ImageError, UserError
from queuepretrain.files import write_text
from queuepretrain.inference.evaluation.exam import Confusion, Item, Miss, Misses, Outcome, Section, Table
from queuepretrain.inference.evaluation.tables import Result, score_tables, verdict_sentence
from queuepretrain.inference.wording import one_line

THUMBNAIL, JPEG_QUALITY = 160, 75
LONGEST_TEXT, LONGEST_NAME, MOST_ROWS = 300, 30, 200
RIGHT_RGB, WRONG_RGB = "26 152 80", "215 48 39"

# A file that begins so is a report, and may be replaced.
MARK = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="queuepretrain report">
"""
HEAD = """<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; --line: #8885; --right: #1a9850 }
body { font: 16px/1.4 system-ui, sans-serif; max-width: 60rem; margin: 0 auto; padding: 1rem; overflow-wrap: anywhere }
h2 { margin: 2rem 0 .5rem; font-size: 1.25rem }
h3 { margin: 0 0 .3rem; font-size: .8rem; font-weight: 600; opacity: .75 }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .1rem 1rem }
dt, small, .note { opacity: .75 }
dd, figure { margin: 0 }
.verdict { padding: .75rem 1rem; border-radius: .4rem; background: #8882; font-weight: 600 }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .5rem; border-bottom: 1px solid var(--line); text-align: right; white-space: nowrap }
tr > :first-child { position: sticky; left: 0; padding-left: 0; background: Canvas; text-align: left }
tbody th { font-weight: 400; white-space: normal; overflow-wrap: break-word; max-width: 45vw }
article { display: flex; flex-wrap: wrap; gap: .75rem 1.25rem; padding: 1rem 0; border-top: 1px solid var(--line) }
article > h3 { flex-basis: 100%; margin-bottom: -.4rem }
.query { flex: 0 0 auto; max-width: 100% }
.query:not(:has(img)) { flex-basis: 100%; font-weight: 600 }
.right { flex: 1 1 8rem }
.right h3 { color: var(--right); opacity: 1 }
.found { flex: 4 1 20rem }
.items { display: flex; flex-wrap: wrap; gap: .2rem .6rem }
.items p { flex-basis: 100%; margin: 0 }
figure { width: 6.5rem; font-size: .75rem }
figure small:last-child { display: block }
img { display: block; width: 6.5rem; height: 6.5rem; object-fit: contain; background: #8881 }
.query figure { width: 9rem; font-size: .9rem }
.query img { width: 9rem; height: 9rem }
.right img { outline: 2px solid var(--right); outline-offset: -2px }
article > :has(.drawn) { flex: 1 1 18rem }
.drawn, .drawn img { width: 100%; height: auto; max-height: 30rem; outline: none; font-size: .9rem }
.matrix td { min-width: 1.6rem; padding: .25rem .3rem; border: 1px solid var(--line); text-align: center }
.matrix thead th { padding: .4rem 0; font-weight: 400; text-align: center; vertical-align: bottom }
.matrix thead bdi { writing-mode: vertical-rl; rotate: 180deg; display: inline-block }
.legend span { display: inline-block; margin: 0 .8rem .2rem 0; padding-left: .3rem; border-left: 1.2rem solid }
</style>
"""


def check_target(path: Path) -> None:
    """Only an earlier report is replaced."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--report {path} must end in .html")
    if os.path.lexists(path) and not _is_report(path):
        raise UserError(f"--report {path} exists and is not a report of `evaluate`: choose another name")
    folder = next(folder for folder in path.absolute().parents if os.path.lexists(folder))
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise UserError(f"--report {path} cannot be written: {folder} is not a folder that you may write in")


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(len(MARK)) == MARK


def write_report(
    target: Path, result: Result, model_name: str, data_name: str, ours: Outcome, theirs: Outcome | None
) -> None:
    facts = {"Model": model_name, "Against": result.get("against", {}).get("model"), "Data": data_name}
    parts = [f"<title>{_text(model_name)} on {_text(data_name)}</title>", "<h1>Evaluation</h1>", "<dl>"]
    parts += [f"<dt>{name}</dt><dd>{_text(value)}</dd>" for name, value in facts.items() if value]
    parts.append("</dl>")
    if theirs:
        parts.append(f'<p class="verdict">{_text(verdict_sentence(result, model_name), 4 * LONGEST_TEXT)}</p>')
        parts.append('<p class="note">A difference is within noise when its interval includes 0.</p>')
    ranks = [one.queries.ranks for one in (ours, theirs) if one and one.queries and one.queries.ranks is not None]
    for section in [*score_tables(result), *ours.sections]:
        parts += _section(section, ranks)
    check_target(target)  # scoring may have taken hours
    write_text(target, MARK + HEAD + "\n".join(parts) + "\n</html>\n")


def _section(section: Section, ranks: Sequence[np.ndarray]) -> Iterator[str]:
    yield f"<h2>{_text(section.title)}</h2>"
    match section:
        case Table():
            yield from _table(section)
        case Confusion():
            yield from _matrix(section)
        case Misses(worst=[]):
            yield '<p class="note">None: every one was answered rightly.</p>'
        case Misses():
            keys = [
                f'<span style="border-color: rgb{rgb}">{_name(name)}</span>' for name, rgb in section.legend.items()
            ]
            yield f'<p class="legend">{"".join(keys)}</p>' if keys else ""
            yield from (_miss(miss, [one[miss.number] for one in ranks]) for miss in section.worst)


def _table(table: Table) -> Iterator[str]:
    yield '<div class="wide"><table><thead><tr>'
    yield "".join(f"<th>{_text(name)}</th>" for name in table.header) + "</tr></thead><tbody>"
    for name, *cells in table.rows[:MOST_ROWS]:
        yield f"<tr><th>{_text(name)}</th>" + "".join(f"<td>{_text(cell)}</td>" for cell in cells) + "</tr>"
    yield "</tbody></table></div>"
    if len(table.rows) > MOST_ROWS:
        yield f'<p class="note">The first {MOST_ROWS} of {len(table.rows)}. <code>--json</code> has them all.</p>'


def _matrix(confusion: Confusion) -> Iterator[str]:
    """A cell's shade is its share of its row."""
    yield f'<p class="note">{_text(confusion.note)}{" The figures are in %." * confusion.as_shares}</p>'
    yield '<div class="wide"><table class="matrix"><thead><tr><th></th>'
    yield "".join(f"<th>{_name(name)}</th>" for name in confusion.columns) + "</tr></thead><tbody>"
    for name, counts, are_right in zip(confusion.rows, confusion.counts, confusion.are_right, strict=True):
        cells = []
        for count, share, is_right in zip(counts, counts / counts.sum(), are_right, strict=True):
            figure = (f"{100 * share:.0f}" if share > 0.005 else "·") if confusion.as_shares else count
            shade = f"rgb({RIGHT_RGB if is_right else WRONG_RGB} / {0.7 * share**0.5:.2f})"
            cells.append(f'<td style="background: {shade}">{figure}</td>' if count else "<td></td>")
        yield f"<tr><th>{_name(name)}</th>{''.join(cells)}</tr>"
    yield "</tbody></table></div>"


def _miss(miss: Miss, ranks: Sequence[float]) -> str:
    """`ranks`: this model's, and the other's if there is one."""
    places = [f"rank {rank:.0f}" if np.isfinite(rank) else "no rank" for rank in ranks]
    parts = [f"<h3>Query: its right answer has {', and with the other model '.join(places)}</h3>"] if places else []
    parts.append(_part("query", "", [miss.query]))
    if miss.right:
        parts.append(_part("right", "Right", miss.right))
    if miss.found:
        parts.append(_part("found", "Found instead" if places else "Found", miss.found))
    return f"<article>{''.join(parts)}</article>"


def _part(kind: str, title: str, items: Sequence[Item]) -> str:
    heading = f"<h3>{title}</h3>" if title else ""
    return f'<div class="{kind}">{heading}<div class="items">{"".join(map(_item, items))}</div></div>'


def _item(item: Item) -> str:
    score = "" if item.score is None else f"<small>{item.score:.3f}</small> "
    if item.image is None:
        return f"<p>{score}<bdi>{_text(item.text)}</bdi></p>"
    name = _text(os.path.basename(str(item.image)))
    words = f"{score}<bdi>{_text(item.text, LONGEST_TEXT // 3)}</bdi> <small>{name}</small>"
    kind, source = (' class="drawn"', _as_url(item.picture)) if item.picture else ("", _thumbnail(item.image))
    return f'<figure{kind}><img src="{source}" alt="{name}"><figcaption>{words}</figcaption></figure>'


def _thumbnail(image: ImageFile) -> str:
    try:
        picture = preview(image, THUMBNAIL)
    except ImageError:  # it was there when it was scored, and the scores are still worth having
        return "data:,"
    picture.thumbnail((THUMBNAIL, THUMBNAIL))
    return _as_url(picture)


def _as_url(picture: Image.Image) -> str:
    file = io.BytesIO()
    picture.info.clear()  # a photo's comment or colour profile can be larger than its thumbnail
    picture.save(file, "jpeg", quality=JPEG_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _name(name: str) -> str:
    return f"<bdi>{_text(name, LONGEST_NAME)}</bdi>"


def _text(text: str, longest: int = LONGEST_TEXT) -> str:
    return html.escape(one_line(text, longest))
