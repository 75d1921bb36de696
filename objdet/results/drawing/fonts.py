"""Text in any script, set in whichever fonts have its characters.

A font is named by its file, and None is Pillow's own, which has ASCII and little else.
"""

import logging
import math
import os
import re
import sys
import unicodedata
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, cast

from PIL import Image, ImageDraw, ImageFont, features

from objdet.errors import ObjdetError

# Plain sans-serif fonts of Linux, macOS and Windows, tried before all the others.
_PREFERRED = (
    "dejavusans", "notosans-regular", "segoeui", "arial",
    "notosanscjk-regular", "msyh", "yugothr", "malgun", "leelawui", "nirmala",
    "arial unicode", "hiragino sans gb", "applesdgothicneo", "thonburi", "kohinoor", "geezapro",
)  # fmt: skip
_STYLED = re.compile("bold|italic|oblique|light|thin")
_FONT_SUFFIXES = (".ttf", ".otf", ".ttc", ".otc")
_PLACEHOLDER_FONT = "lastresort"  # macOS's has a box for every character.
_NOT_A_CHARACTER = "\U0010ffff"
_PROBE_SIZE = 16
# Scripts, by the first word of their characters' Unicode names.
_CJK = {
    "CJK",
    "HIRAGANA",
    "KATAKANA",
    "HANGUL",
    "BOPOMOFO",
    "IDEOGRAPHIC",
    "FULLWIDTH",
    "HALFWIDTH",
}
_SHAPED = {
    "ARABIC", "HEBREW", "SYRIAC", "THAANA", "DEVANAGARI", "BENGALI", "GURMUKHI", "GUJARATI",
    "ORIYA", "TAMIL", "TELUGU", "KANNADA", "MALAYALAM", "SINHALA", "THAI", "LAO", "TIBETAN",
    "MYANMAR", "KHMER",
}  # fmt: skip


class Text(NamedTuple):
    """A rendered line, and how far it reaches above and below its baseline."""

    opacity: Image.Image
    width: int
    ascent: int
    descent: int


class _Run(NamedTuple):
    text: str
    font: str | None


def checked_font(font: str | os.PathLike[str]) -> str:
    """The file of the caller's font, given as a path or as an installed font's file name."""
    try:
        return str(Path(str(ImageFont.truetype(Path(font).expanduser()).path)).absolute())
    except (OSError, TypeError, ValueError) as error:
        raise ObjdetError(
            f"font must be a TrueType or OpenType file, and {str(font)!r} does not open as one"
        ) from error


@lru_cache(maxsize=4096)
def drawable_name(name: str, class_id: int, font: str | None) -> str:
    """A class's name on one line. Its id stands in for characters that no font has."""
    name = unicodedata.normalize("NFC", " ".join(name.split()))
    if name.isascii():
        return name
    clusters = list(_clusters(name))
    missing = [c for c in clusters if not _has(_font_for(c, font), c)]
    if missing:
        _warn_of_missing_font(_font_to_install(missing[0][0]))
        rest = "".join(cluster for cluster in clusters if cluster not in missing)
        return " ".join([*rest.split(), f"#{class_id}"])
    if not _SHAPED.isdisjoint(map(_script, name)) and not features.check_feature("raqm"):
        _warn_of_missing_shaper()
    return name


@lru_cache(maxsize=2048)
def render_text(text: str, size: int, font: str | None) -> Text:
    """Names and scores recur, and setting type would be most of drawing."""
    runs = [_Run(text, None)] if text.isascii() and font is None else _runs(text, font)
    ascent, descent, width = size, round(size * 0.35), 0
    pieces = []
    for run in _left_to_right(runs):
        face = _open(run.font, size)
        if run.font is not None:  # Stacked marks, as in Thai, reach past a Latin line.
            _, top, _, bottom = face.getbbox(run.text, anchor="ls")
            ascent, descent = max(ascent, math.ceil(1 - top)), max(descent, math.ceil(1 + bottom))
        pieces.append((width, run.text, face))
        width += math.ceil(face.getlength(run.text))
    opacity = Image.new("L", (width + 1, ascent + descent))
    pen = ImageDraw.Draw(opacity)
    for x, piece, face in pieces:
        pen.text((x, ascent), piece, fill=255, font=face, anchor="ls")
    return Text(opacity, opacity.width, ascent, descent)


def _runs(text: str, font: str | None) -> list[_Run]:
    """`text` in stretches of one font each. A word keeps to one font if any has all of it."""
    runs: list[_Run] = []
    whole = _font_for(text, font)
    if _has(whole, text) and (font is None or whole == font):
        return [_Run(text, whole)]
    for _, group in groupby(_clusters(text), key=lambda cluster: _script(cluster[0])):
        clusters = list(group)
        word = "".join(clusters)
        for piece in [word] if _has(_font_for(word, font), word) else clusters:
            chosen = _font_for(piece, font)
            if runs and (runs[-1].font == chosen or _can_follow(runs[-1], piece)):
                runs[-1] = _Run(runs[-1].text + piece, runs[-1].font)
            else:
                runs.append(_Run(piece, chosen))
    return runs


def _can_follow(run: _Run, piece: str) -> bool:
    """Spaces and punctuation take the font of what comes before them."""
    return not any(map(str.isalnum, piece)) and _has(run.font, piece)


def _left_to_right(runs: list[_Run]) -> list[_Run]:
    """Runs in the order that they are seen in. Pillow orders the characters within each."""
    groups = []
    for is_backwards, group in groupby(runs, key=lambda run: _is_right_to_left(run.text)):
        *others, last = group
        # A space where the direction turns belongs between the two, not at the far end of one.
        trimmed = [*others, _Run(last.text.rstrip(), last.font)]
        groups.append(trimmed[::-1] if is_backwards else trimmed)
        if last.text.endswith(" "):
            groups.append([_Run(" ", last.font)])
    if _is_right_to_left("".join(run.text for run in runs)):
        groups.reverse()
    return [run for group in groups for run in group]


def _is_right_to_left(text: str) -> bool:
    kinds = (kind for kind in map(unicodedata.bidirectional, text) if kind in ("L", "R", "AL"))
    return next(kinds, "L") != "L"


def _clusters(text: str) -> Iterator[str]:
    """Each character with the marks and joiners that follow it, which must share its font."""
    start = 0
    for index, character in enumerate(text):
        if index and unicodedata.category(character) not in ("Mn", "Mc", "Me", "Cf"):
            yield text[start:index]
            start = index
    yield text[start:]


def _script(character: str) -> str:
    return unicodedata.name(character, "UNNAMED").replace("-", " ").split()[0]


@lru_cache(maxsize=4096)
def _font_for(text: str, first_choice: str | None) -> str | None:
    """The best font that has all of `text`; Pillow's own for ASCII, and when there is none."""
    if first_choice is not None and _has(first_choice, text):
        return first_choice
    if text.isascii():
        return None
    return next((font for font in _installed_fonts() if _has(font, text)), None)


def _has(font: str | None, text: str) -> bool:
    if font is None:
        return text.isascii()
    # The highest first, as it is the likeliest to be missing.
    return all(_has_character(font, character) for character in sorted(text, reverse=True))


@lru_cache(maxsize=65_536)
def _has_character(font: str, character: str) -> bool:
    """Pillow has no way to ask, but a font draws all that it lacks as one and the same glyph."""
    if unicodedata.category(character) == "Cf" or _script(character) == "VARIATION":
        return True  # These have no glyph of their own.
    try:
        face = ImageFont.truetype(font, _PROBE_SIZE, layout_engine=ImageFont.Layout.BASIC)
        glyph, lacking = (
            (face.getlength(c), bytes(face.getmask(c))) for c in (character, _NOT_A_CHARACTER)
        )
    except OSError:  # A damaged file, or a font of fixed-size pictures.
        return False
    return glyph != lacking and (any(glyph[1]) or character.isspace())


@lru_cache(maxsize=128)
def _open(font: str | None, size: int) -> ImageFont.FreeTypeFont:
    if font is None:
        return cast(ImageFont.FreeTypeFont, ImageFont.load_default(size))
    return ImageFont.truetype(font, size)


@cache
def _installed_fonts() -> list[str]:
    """Every font file, the plainest first."""

    def rank(file: tuple[str, str]) -> tuple[int, bool, bool, int, tuple[str, str]]:
        name = file[1].lower().rpartition(".")[0]
        preference = _PREFERRED.index(name) if name in _PREFERRED else len(_PREFERRED)
        return preference, bool(_STYLED.search(name)), "sans" not in name, len(name), file

    files = [
        (folder, name)
        for root in _font_folders()
        for folder, _, names in os.walk(root)
        for name in names
        if name.lower().endswith(_FONT_SUFFIXES) and _PLACEHOLDER_FONT not in name.lower()
    ]
    return [f"{folder}{os.sep}{name}" for folder, name in sorted(files, key=rank)]


def _font_folders() -> list[str]:
    if sys.platform == "win32":
        folders = [r"%WINDIR%\Fonts", r"%LOCALAPPDATA%\Microsoft\Windows\Fonts"]
        folders = [os.path.expandvars(folder) for folder in folders]
    elif sys.platform == "darwin":
        folders = ["/System/Library/Fonts", "/Library/Fonts", "~/Library/Fonts"]
    else:
        own = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
        shared = os.environ.get("XDG_DATA_DIRS") or "/usr/local/share:/usr/share"
        folders = ["~/.fonts", *(f"{folder}/fonts" for folder in [own, *shared.split(":")])]
    # Path.expanduser raises for a user without a home, as in many containers.
    return [os.path.expanduser(folder) for folder in folders]  # noqa: PTH111


def _font_to_install(character: str) -> str:
    script = _script(character)
    if script in _CJK:
        return "Noto Sans CJK (on Debian or Ubuntu: apt install fonts-noto-cjk)"
    if unicodedata.category(character).startswith("S"):
        return "Symbola or Noto Emoji (on Debian or Ubuntu: apt install fonts-symbola)"
    family = f"Noto Sans {script.title()}" if script in _SHAPED else "the Noto Sans fonts"
    return f"{family} (on Debian or Ubuntu: apt install fonts-noto-core)"


@cache
def _warn_of_missing_font(advice: str) -> None:
    logging.getLogger("objdet").warning(
        "no installed font has the characters of a class name, so its label shows the class id; "
        "install %s and restart Python, or call draw(font=FILE)",
        advice,
    )


@cache
def _warn_of_missing_shaper() -> None:
    logging.getLogger("objdet").warning(
        "Pillow cannot join or order the letters of a class name without FriBiDi. Install it "
        "(apt install libfribidi0, brew install fribidi, or conda install fribidi) "
        "and restart Python"
    )
