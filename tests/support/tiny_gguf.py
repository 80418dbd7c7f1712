"""A tiny text-only chat model, saved both for transformers and as a GGUF file for llama.cpp."""

import json

import torch
import transformers
from tiny_text import WORDS
from tokenizers import ByteLevelBPETokenizer

ANSWERS = ["Yes", "No", *"12345ABCDE"]
_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_HEADS = 2
_GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "post_attention_layernorm": "ffn_norm",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def save_text_judge(folder, answers=ANSWERS):
    """Saves a Llama with random weights that nearly always writes one of the answers, and returns its folder.

    Which answer it prefers depends on the whole prompt.
    """
    torch.manual_seed(0)
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([*WORDS, " ".join(WORDS), "Yes", "No"] * 2, vocab_size=2000, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, bos_token="<|im_start|>", eos_token="<|im_end|>", chat_template=_TEMPLATE
    )
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=_HEADS,
        initializer_range=0.1,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = transformers.LlamaForCausalLM(config)

    with torch.no_grad():
        # The first dimension is large for every token, and raises the logits of the answers alone.
        model.model.embed_tokens.weight[:, 0] = 1
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[tokenizer.convert_tokens_to_ids(answers), 0] = 8
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_gguf(folder, path):
    """Writes the model of `save_text_judge` as a GGUF file in float32, and returns its path."""
    import gguf

    model = transformers.LlamaForCausalLM.from_pretrained(folder)
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(_HEADS)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_tokenizer(writer, folder)

    for name, weight in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:
            # transformers rotates the two halves of a head against each other, and llama.cpp rotates neighbours.
            weight = weight.unflatten(0, (_HEADS, 2, -1)).transpose(1, 2).flatten(0, 2)
        for transformers_name, gguf_name in _GGUF_NAMES.items():
            name = name.replace(transformers_name, gguf_name)
        writer.add_tensor(name, weight.numpy())

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_tokenizer(writer, folder):
    import gguf

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    merges = json.loads((folder / "tokenizer.json").read_text())["model"]["merges"]
    special_tokens = tokenizer.all_special_tokens

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special_tokens else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(_TEMPLATE)
