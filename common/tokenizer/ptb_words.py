"""The words that the Java PTB tokenizer treats specially, found by giving it a dictionary and all short strings.

Each list holds regular expressions. Letter case does not matter, except inside `(?-i:...)`.
"""


def _capitalized(words: str) -> list[str]:
    return [f"(?-i:{word[0]}){word[1:]}" for word in words.split()]


FUSED = "cannot gonna gotta wanna gimme lemme".split()
"""Split after the third letter."""

TITLES = (
    "adj adm adv alex assoc asst atty attys ave brig capt cf cie cmdr col comdr cpl dept det dr drs elec ens ft gen "
    "gov govs hon insp invt jos lieut lt maj messrs mlle mme mr mrs ms msgr mt natl pfc ph pres prof profs pvt rep "
    "reps rev sen sens sfc sgt spc st ste supt supts treas vs wm m(?-i:[ft])g"
).split()
"""Abbreviations that keep their full stop."""

CLOSING_ABBREVIATIONS = (
    "al ala apr ariz assn aug bancorp bhd bldg blvd bros calif co colo conn corp cos ct dak dec esq est etc ext feb "
    "fla fri ga inc ind intl jan jr jul jun kan kans ky ltd mar md mich minn mo mon mont neb nev nov oct okla penn plc "
    r"rd rt sep sept seq sq sr sys tel tenn thu tue tues univ va vt wed wis wisc wyo pp?t(?-i:[ey])s? ed\.d ph\.d"
).split() + _capitalized("Ark Az Del Ill La Mass Miss Ore Pa Tex Wash")
"""These keep it too, and may end a sentence, so they are also cut from a single character that follows."""

BEFORE_A_NUMBER = "art ca figs? nos? op pp prop".split()
"""These keep it only before a digit."""

SENTENCE_STARTERS = _capitalized(
    "A About According Additionally After An As At But Earlier He Her Here However If In It Last Many More Now Once "
    "One Other Our She Since So Some Such That The Their Then There These They This We What When While Yet You "
    r"Mr\. Ms\."
)
"""Before one of these, a single letter with a full stop is the end of a sentence and not an initial."""

FILE_EXTENSIONS = (
    "bat bmp c cgi class cpp dll doc docx exe gif gz h htm html jar java jpeg jpg mov mp3 pdf php pl png ppt ps py sql "
    "tar txt wav x xml zip"
).split()
