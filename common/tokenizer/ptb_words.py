"""The words that the Java PTB tokenizer treats specially, found by running it on a dictionary and all short strings.

Each list holds regular expressions. Letter case does not matter, except inside `(?-i:...)`.
"""


def _require_capital(words: str) -> list[str]:
    """Returns a pattern for each space-separated word, in which the first letter is case-sensitive."""
    return [f"(?-i:{word[0]}){word[1:]}" for word in words.split()]


FUSED_WORDS = "cannot gonna gotta wanna gimme lemme".split()
"""Contractions that are split after the third letter, as "cannot" becomes "can" and "not"."""

TITLES = (
    "adj adm adv alex assoc asst atty attys ave brig capt cf cie cmdr col comdr cpl dept det dr drs elec ens ft gen "
    "gov govs hon insp invt jos lieut lt maj messrs mlle mme mr mrs ms msgr mt natl pfc ph pres prof profs pvt rep "
    "reps rev sen sens sfc sgt spc st ste supt supts treas vs wm m(?-i:[ft])g"
).split()
"""Titles and similar abbreviations, which keep their full stop."""

SENTENCE_FINAL_ABBREVIATIONS = (
    "al ala apr ariz assn aug bancorp bhd bldg blvd bros calif co colo conn corp cos ct dak dec esq est etc ext feb "
    "fla fri ga inc ind intl jan jr jul jun kan kans ky ltd mar md mich minn mo mon mont neb nev nov oct okla penn plc "
    r"rd rt sep sept seq sq sr sys tel tenn thu tue tues univ va vt wed wis wisc wyo pp?t(?-i:[ey])s? ed\.d ph\.d"
).split() + _require_capital("Ark Az Del Ill La Mass Miss Ore Pa Tex Wash")
"""Abbreviations that keep their full stop and may end a sentence.

A single character after the full stop is a new token.
"""

NUMBER_ABBREVIATIONS = "art ca figs? nos? op pp prop".split()
"""Abbreviations that keep their full stop only before a digit."""

SENTENCE_STARTERS = _require_capital(
    "A About According Additionally After An As At But Earlier He Her Here However If In It Last Many More Now Once "
    "One Other Our She Since So Some Such That The Their Then There These They This We What When While Yet You "
    r"Mr\. Ms\."
)
"""Words that often start a sentence.

Before such a word, a single letter with a full stop ends a sentence, and is not an initial.
"""

FILE_EXTENSIONS = (
    "bat bmp c cgi class cpp dll doc docx exe gif gz h htm html jar java jpeg jpg mov mp3 pdf php pl png ppt ps py sql "
    "tar txt wav x xml zip"
).split()
"""The extensions that make a file name, such as "1.jpg", a single token."""
