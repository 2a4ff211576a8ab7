"""What a card's name says, however people and drivers spell it."""

import re
from dataclasses import dataclass
from enum import StrEnum

from fit.hardware.rig import Card, Family


class Maker(StrEnum):
    NVIDIA = "NVIDIA"
    AMD = "AMD"
    INTEL = "Intel"
    APPLE = "Apple"


_MAKER_WORDS = {
    Maker.NVIDIA: re.compile(r"nvidia|geforce|tesla|quadro|\b(?:rtx|gtx)"),
    Maker.AMD: re.compile(r"radeon|instinct|ryzen|\b(?:amd\b|radv\b|rx)"),
    Maker.INTEL: re.compile(r"\b(?:intel|arc|iris|uhd)\b"),
    Maker.APPLE: re.compile(r"\bapple\b"),
}
_NOISE = re.compile(
    r"nvidia|geforce|tesla|quadro|radeon|instinct|graphics|generation|edition|workstation|blackwell|"
    r"\bmacbook(?: pro| air)?\b|\bmac (?:studio|mini|pro)\b|\bimac\b|"
    r"\b(?:amd|intel|apple|gpu|oem|lhr|fe|oc|founders|with max q design)\b|\b(?:rtx|gtx|rx)|\bhbm\d?e?\b"
)
_BRACKETS = re.compile(r"\([^()]*\)")
_SIZE = re.compile(r"\b(\d{1,3}) ?g(?:i?b)?\b")
_FORM = re.compile(r"\b(pcie|sxm|nvl)\d?\b")
_MESA_CHIP = re.compile(r"\(radv (\w+)\)")

_AMD_INTEGRATED = re.compile(r"\b(?:radeon graphics|\d{3}m|80\d0s|vega \d{1,2} graphics|custom gpu|ryzen)\b")
_AMD_DISCRETE_CHIP = re.compile(r"navi|polaris|vega[12]0|gfx12")
_INTEL_DISCRETE = re.compile(r"\b(?:a\d{2,3}m?|b[5-9]\d0?|bmg|dg\d|data center|xe max)\b")
_OTHER_INTEGRATED = re.compile(r"\b(?:adreno|mali|tegra|llvmpipe)\b")


@dataclass(frozen=True)
class CardName:
    key: str  # the model alone, as in "3090ti"
    gb: int | None
    form: str | None  # pcie, sxm or nvl
    maker: Maker | None


def _words(name: str) -> str:
    """Return the name in small letters, without brackets or punctuation."""
    text = _BRACKETS.sub(" ", name[:200].lower())
    return re.sub(r"[^a-z0-9]+", " ", text)


def _chip(name: str) -> str:
    """Return the chip that Mesa's Vulkan driver adds to a name, as in "(RADV GFX1151)", or nothing."""
    match = _MESA_CHIP.search(name.lower())
    return match[1] if match else ""


def named_maker(name: str) -> Maker | None:
    for maker, words in _MAKER_WORDS.items():
        if words.search(name.lower()):
            return maker
    return None


def card_maker(card: Card) -> Maker | None:
    if card.family is Family.AMD:
        return Maker.AMD
    if card.family is Family.APPLE:
        return Maker.APPLE
    if card.family is Family.OTHER:
        return named_maker(card.name)
    return Maker.NVIDIA


def read_name(name: str) -> CardName:
    first_model = name.partition("/")[0]  # a driver may give one name to several cards: "Instinct MI50/MI60"
    text = re.sub(r"\b(mobile|notebook)\b", "laptop", _words(first_model))
    size, form = _SIZE.search(text), _FORM.search(text)
    model = _FORM.sub("", _SIZE.sub("", text))
    key = _NOISE.sub("", model).replace(" ", "") or _chip(name)
    gb = int(size[1]) if size else None
    if key == "gh200" and gb in (120, 240, 480):  # NVIDIA names the 96 GB GH200 after the RAM of its CPU
        gb = None
    return CardName(key, gb, form[1] if form else None, named_maker(name))


def is_same_model(one: str, other: str) -> bool:
    """Return whether two names are of one model of card, with whatever memory."""
    return read_name(one).key == read_name(other).key


def looks_integrated(name: str) -> bool:
    """Return whether this names a GPU on the CPU's chip. `llama-server --list-devices` gives nothing else to go by."""
    maker, words = named_maker(name), _words(name)
    if maker is Maker.AMD:
        return bool(_AMD_INTEGRATED.search(words)) and not _AMD_DISCRETE_CHIP.match(_chip(name))
    if maker is Maker.INTEL:
        return not _INTEL_DISCRETE.search(name.lower())
    return maker is Maker.APPLE or bool(_OTHER_INTEGRATED.search(words))


def is_slip(typed: str, key: str) -> bool:
    """Return whether `typed` is `key` with a letter for a digit, or with two neighbours swapped."""
    if typed.translate(str.maketrans("ol", "01")) == key:
        return True
    swaps = (typed[:at] + typed[at + 1] + typed[at] + typed[at + 2 :] for at in range(len(typed) - 1))
    return key in swaps
