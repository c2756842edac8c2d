"""Escape the text cells of tab-separated files, so that the table readers recover them."""

import re
from collections.abc import Sequence

from daskgen.errors import DaskgenError, format_examples

COMMENT_PREFIXES = ("# ", "##")
_FORMULA = r"'*\s*[=+\-@\uff1d\uff0b\uff0d\uff20]"
_FORMULA_CELL, _GUARDED_CELL = re.compile(_FORMULA), re.compile(f"'{_FORMULA}")
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_QUOTE_TRIGGER = re.compile(r'["\t\r\n]')
_ESCAPE_TRIGGER = re.compile(r"""["'#\t\r\n=+\-@\uff1d\uff0b\uff0d\uff20]""")
_CONTROL_CHARACTER = re.compile("[\0\t\r\n\x1f]")


def escape_cells(cells: Sequence[str], *, guard_formulas: bool = False) -> Sequence[str]:
    """Quote cells as CSV does. With `guard_formulas`, prefix formulas with an apostrophe."""
    if not _ESCAPE_TRIGGER.search("".join(cells)):
        return cells
    pattern = _FORMULA_CELL if guard_formulas else _GUARDED_CELL
    guarded = (f"'{cell}" if pattern.match(cell) else cell for cell in cells)
    return [
        _quote_cell(cell)
        if _QUOTE_TRIGGER.search(cell) or cell.startswith(COMMENT_PREFIXES)
        else cell
        for cell in guarded
    ]


def escape_ids(ids: Sequence[str]) -> Sequence[str]:
    """Escape IDs for a file that PLINK reads.

    PLINK has no quoting, so an ID is verbatim unless the readers would take it for a quoted cell,
    a guarded formula or a comment.
    """
    check_ids(ids)
    if not re.search("[\"'#]", "".join(ids)):
        return ids
    return [
        _quote_cell(name)
        if _QUOTED_CELL.fullmatch(name) or name.startswith(COMMENT_PREFIXES)
        else "'" * bool(_GUARDED_CELL.match(name)) + name
        for name in ids
    ]


def check_ids(ids: Sequence[str]) -> None:
    """Raise for IDs that would not round-trip, since the readers split and strip cells."""
    if _CONTROL_CHARACTER.search("".join(ids)) or "" in ids or [*map(str.strip, ids)] != [*ids]:
        invalid = (x for x in ids if not x or x != x.strip() or _CONTROL_CHARACTER.search(x))
        raise DaskgenError(
            "An ID in a text file cannot be empty, start or end with whitespace, or contain a tab, "
            f"a line break or a control character; got {format_examples(invalid)}. Rename it."
        )


def join_family_ids(family_ids: Sequence[str], individual_ids: Sequence[str]) -> list[str]:
    """Return FID_IID for each sample, the sample ID where IIDs repeat across families."""
    return [f"{fid}_{iid}" for fid, iid in zip(family_ids, individual_ids, strict=True)]


def unquote_cell(cell: str) -> str:
    """Remove the quotation marks that enclose a whole cell. Any others are literal."""
    return cell[1:-1].replace('""', '"') if _QUOTED_CELL.fullmatch(cell) else cell


def remove_formula_guards(cells: Sequence[str]) -> list[str]:
    """Remove the apostrophe that escaping adds before a spreadsheet formula."""
    return [cell[1:] if cell[:1] == "'" and _GUARDED_CELL.match(cell) else cell for cell in cells]


def _quote_cell(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'
