"""The default prompt and length for a chat model that is asked for a caption."""

SHORT_PROMPT = "Write a short caption for this photo."
CUSTOM_PROMPT_MAX_TOKENS = 512
"""The length limit where nothing is known about the captions that a prompt asks for."""
