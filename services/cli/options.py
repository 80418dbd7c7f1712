"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Device = Annotated[str, typer.Option(help="auto (CUDA if there is one), cpu, cuda or cuda:N.")]
References = Annotated[Path, typer.Argument(help="A caption file or a data set's folder, in any format that is read.")]
Metrics = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME,...", help="Default: bleu, rouge_l, cider. Or meteor, spice, any reward, my_module:Class."
    ),
]
Tokenizer = Annotated[
    str,
    typer.Option(
        metavar="NAME", help="ptb (pycocoevalcap's), unicode (any script), whitespace or simple. auto: ptb if it can."
    ),
]
SplitName = Annotated[str | None, typer.Option(metavar="S", help="Score only this split, such as val or test.")]
Idf = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Take CIDEr's document frequencies from these references.")
]
SkipUnknown = Annotated[bool, typer.Option("--skip-unknown", help="Leave out predictions that have no references.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change one setting, as in hinge.margin=1.")
]
Images = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The photos' folder, if it is not beside the captions.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
RewardActors = Annotated[
    int | None,
    typer.Option(min=1, max=256, help="How many Ray actors score captions. Default: 1, or a cluster's scorer CPUs."),
]
EmbeddingReplicas = Annotated[int, typer.Option(min=1, max=64, help="How many Ray actors run the rewards' models.")]
EmbeddingCache = Annotated[int, typer.Option(min=0, help="The memory in which those models' vectors are kept, in all.")]

_READING = "Reading captions"
IdColumn = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="The images' ids. Twice if two files differ.", rich_help_panel=_READING),
]
PhotoColumn = Annotated[
    str | None, typer.Option(metavar="NAME", help="The photos, or their paths.", rich_help_panel=_READING)
]
PredictionColumn = Annotated[
    str | None, typer.Option(metavar="NAME", help="The model's captions.", rich_help_panel=_READING)
]
PredictionColumns = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="The models' captions. Twice for A's and B's.", rich_help_panel=_READING),
]
MoreReferences = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="Another file of references, line by line.", rich_help_panel=_READING),
]
ReferenceColumn = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="The references. Repeat it for several columns.", rich_help_panel=_READING),
]
ReferenceSeparator = Annotated[
    str | None,
    typer.Option(metavar="TEXT", help="What stands between references in one cell, or none.", rich_help_panel=_READING),
]
Encoding = Annotated[
    str | None,
    typer.Option(
        metavar="[FILE=]NAME", help="Of text that is not UTF-8 or UTF-16, such as gbk.", rich_help_panel=_READING
    ),
]
Extract = Annotated[
    str,
    typer.Option(
        metavar="auto|none|PATTERN",
        help="auto cuts reasoning, tags and markers. A pattern's first group is the caption.",
        rich_help_panel=_READING,
    ),
]
