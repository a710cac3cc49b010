"""The tiny model and the data sets that the front ends are given, as files."""

from __future__ import annotations

import json
from pathlib import Path

WORDS = ["<pad>", "<eos>", "<bos>", "<unk>", *"abcdefghijkl"]
CHAT = "{% for m in messages %}{{ m['content'] }} {% if m['role'] == 'assistant' %}<eos>{% endif %}{% endfor %}"


def write_workspace(folder: Path) -> None:
    """Call it in the front end's own environment, so that its version of transformers can read the files."""
    import tokenizers
    import torch
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = dict(pad_token="<pad>", eos_token="<eos>", bos_token="<bos>", unk_token="<unk>")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=CHAT, **special)
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    tokenizer.save_pretrained(folder / "model")
    torch.manual_seed(0)
    sizes = dict(vocab_size=len(WORDS), hidden_size=16, intermediate_size=32, num_hidden_layers=1)
    ids = dict(pad_token_id=0, eos_token_id=1, bos_token_id=2)
    config = transformers.LlamaConfig(**sizes, **ids, num_attention_heads=2, initializer_range=0.2)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")

    letters = WORDS[4:]
    pairs = [(" ".join(letters[n % 5 :][:3]), " ".join(letters[n % 7 :][: 2 + n % 4])) for n in range(96)]
    rows = [{"instruction": question, "input": "", "output": answer} for question, answer in pairs]
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "dataset_info.json").write_text(json.dumps({"tiny": {"file_name": "data.jsonl"}}))
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    zero = {"stage": 2, "reduce_bucket_size": 5000, "allgather_bucket_size": 5000}
    (folder / "deepspeed.json").write_text(json.dumps({**dict.fromkeys(automatic, "auto"), "zero_optimization": zero}))
