"""Runs an audit: reads the data, checks each caption by its text and against its photo, and writes the results."""

from collections.abc import Sequence

from capcritic.common.errors import SettingError
from capcritic.common.files import default_cache
from capcritic.common.readers.examples import read_examples
from capcritic.reward_server.rewards.default import DEFAULT_WITHOUT_REFERENCES
from capcritic.reward_server.scorer import Scorer
from capcritic.reward_server.sets.reading import with_kept_columns
from capcritic.services.audit import outputs
from capcritic.services.audit.entries import Entry, Problem
from capcritic.services.audit.photo_checks import check_against_photos
from capcritic.services.audit.text_checks import TextChecks, mark_duplicates
from capcritic.services.options import AuditOptions
from capcritic.services.photo_scorer import photo_scorer

# `capcritic caption` writes this column.
_CUT_OFF_COLUMN = "cut_off"


def audit(options: AuditOptions) -> str:
    """Audits a data set, writes the results, and returns a summary to print. The data set is only read."""
    outputs.check_paths(options.data, options.out, options.keep)
    entries = []
    reading = with_kept_columns(options.reading, [_CUT_OFF_COLUMN], are_required=False)
    for example in read_examples(options.data, options.images, reading, default_cache()):
        entries += [Entry(example, caption) for caption in example.captions or [""]]

    text_checks = TextChecks([entry.caption for entry in entries])
    scorer = _open_scorer(options, text_checks.language)
    for entry in entries:
        entry.problems = text_checks.problems_of(entry.caption)
        is_marked = str(entry.example.columns.get(_CUT_OFF_COLUMN)).lower() == "true"
        if is_marked and Problem.CUT_OFF not in entry.problems:
            entry.problems.append(Problem.CUT_OFF)
    check_against_photos(entries, scorer, options.min_support)
    mark_duplicates(entries)

    worst_first = sorted(entries, key=Entry.sort_key)
    reward_names = list(scorer.weights) if scorer else []
    outputs.write_table(options.out, worst_first)
    outputs.write_worst_page(options.out, options.data.resolve().name, worst_first, reward_names)
    if options.keep:
        outputs.write_kept(options.keep, entries)
    return _summarize(options, entries)


def _open_scorer(options: AuditOptions, language: str) -> Scorer | None:
    names = [name.lower() for name in options.rewards or [DEFAULT_WITHOUT_REFERENCES]]
    if names == ["none"]:
        return None
    if language != "en" and any(name.startswith(DEFAULT_WITHOUT_REFERENCES) for name in names):
        raise SettingError(
            f"The captions seem to be in another language ('{language}'), and {DEFAULT_WITHOUT_REFERENCES} reads only "
            "English. Give --reward image_match with a multilingual model, --reward rubric, or --reward none."
        )
    return photo_scorer(options.rewards, options.overrides, options.device)


def _summarize(options: AuditOptions, entries: Sequence[Entry]) -> str:
    sound_count = sum(not entry.problems for entry in entries)
    lines = [f"{problem:18}{count:>9,}" for problem, count in outputs.count_problems(entries).items()]
    lines.append(f"{'no problem':18}{sound_count:>9,} of {len(entries):,} captions")
    lines.append("")
    lines.append(f"All the captions, worst first: {options.out / outputs.TABLE_FILE}")
    lines.append(f"The worst, with their photos: {options.out / outputs.PAGE_FILE}")
    if options.keep:
        lines.append(f"Those with no problem: {options.keep}")
    return "\n".join(lines)
