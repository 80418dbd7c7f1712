"""Pretrained transformers models, each split into a vision tower and a `Captioner`.

Chat models, such as SmolVLM, are in the `chat_*` modules. Image-to-text models that have no chat template, such as BLIP
and Florence-2, are in `families`, `storage` and `text_decoder`.
"""
