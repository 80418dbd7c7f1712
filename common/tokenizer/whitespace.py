"""The `whitespace` tokenizer, for text that is tokenized already. Letter case and punctuation stay as they are."""


def spaced_tokens(text: str) -> str:
    return " ".join(text.split())
