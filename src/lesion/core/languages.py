"""Which axes are languages, and their FLORES-200 codes, and telling scripts apart."""

import re
import unicodedata
from functools import cache

_CODES = (
    "af:afr_Latn am:amh_Ethi ar:arb_Arab bg:bul_Cyrl bn:ben_Beng ca:cat_Latn cs:ces_Latn da:dan_Latn de:deu_Latn "
    "el:ell_Grek en:eng_Latn es:spa_Latn et:est_Latn eu:eus_Latn fa:pes_Arab fi:fin_Latn fr:fra_Latn gu:guj_Gujr "
    "ha:hau_Latn he:heb_Hebr hi:hin_Deva hr:hrv_Latn hu:hun_Latn hy:hye_Armn id:ind_Latn is:isl_Latn it:ita_Latn "
    "ja:jpn_Jpan ka:kat_Geor kk:kaz_Cyrl km:khm_Khmr kn:kan_Knda ko:kor_Hang lt:lit_Latn lv:lvs_Latn ml:mal_Mlym "
    "mr:mar_Deva ms:zsm_Latn my:mya_Mymr ne:npi_Deva nl:nld_Latn no:nob_Latn pa:pan_Guru pl:pol_Latn pt:por_Latn "
    "ro:ron_Latn ru:rus_Cyrl si:sin_Sinh sk:slk_Latn sl:slv_Latn sr:srp_Cyrl sv:swe_Latn sw:swh_Latn ta:tam_Taml "
    "te:tel_Telu th:tha_Thai tl:tgl_Latn tr:tur_Latn uk:ukr_Cyrl ur:urd_Arab vi:vie_Latn yo:yor_Latn zh:zho_Hans "
    "zu:zul_Latn"
)
FLORES = dict(pair.split(":") for pair in _CODES.split())


def flores_code(axis: str) -> str | None:
    """`ar` or `arb_Arab` as `arb_Arab`."""
    return axis if re.fullmatch(r"[a-z]{3}_[A-Z][a-z]{3}", axis) else FLORES.get(axis)


ALPHABETS = {"Cyrl": "CYRILLIC", "Latn": "LATIN"}
HAN = re.compile("[\u4e00-\u9fff]")
CHARACTER_SETS = {"Hans": ("gb2312", "big5"), "Hant": ("big5", "gb2312")}
"""A script's own national character set, and the other's."""
STRAY_SHARE = 0.02
"""Names and quotations bring a few characters of the other script into any text."""
JUDGED_CHARACTERS = 2000


def in_script(text: str, script: str) -> bool:
    """Going by its beginning. `Hans` and `Hant` are Simplified and Traditional Chinese."""
    if script in ALPHABETS:
        names = [unicodedata.name(letter, "") for letter in text[:JUDGED_CHARACTERS] if letter.isalpha()]
        return 2 * sum(name.startswith(ALPHABETS[script]) for name in names) > len(names)
    characters = HAN.findall(text, 0, JUDGED_CHARACTERS)
    return sum(_is_stray(character, script) for character in characters) <= STRAY_SHARE * len(characters)


@cache
def _is_stray(character: str, script: str) -> bool:
    own, other = CHARACTER_SETS[script]
    return not character.encode(own, "ignore") and bool(character.encode(other, "ignore"))
