"""The tiny models and their data. The sequences differ in length, so a mean of means is not the mean over tokens."""

import torch

from ...versions import within
from .job import MICRO_BATCH, RANKS, FrameworkJob

VOCABULARY, WIDTH, LENGTH = 32, 16, 12
IGNORED = -100


def rows(job: FrameworkJob) -> list[dict[str, torch.Tensor]]:
    generator = torch.Generator().manual_seed(0)
    made = []
    for ids in torch.randint(3, VOCABULARY, (job.micro_batches * MICRO_BATCH * RANKS, LENGTH), generator=generator):
        used = torch.arange(LENGTH) < torch.randint(3, LENGTH + 1, (), generator=generator)
        made.append({"input_ids": ids * used, "attention_mask": used.long(), "labels": ids.where(used, IGNORED)})
    return made


def language_model(job: FrameworkJob) -> torch.nn.Module:
    import transformers

    torch.manual_seed(0)
    sizes = dict(vocab_size=VOCABULARY, hidden_size=WIDTH, intermediate_size=24, max_position_embeddings=LENGTH)
    sizes.update(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2)
    usual = dict(initializer_range=0.2, use_cache=False)
    if job.pretrained or (job.skips_experts and within(transformers.__version__, "<4.40")):
        experts = dict(num_local_experts=2 if job.pretrained else 16, num_experts_per_tok=2)
        return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **usual, **experts))
    if job.skips_experts and within(transformers.__version__, "<4.42"):  # Of these versions' models, only Jamba skips.
        layers = dict(attn_layer_period=1, attn_layer_offset=0, expert_layer_period=1, expert_layer_offset=0)
        return transformers.JambaForCausalLM(transformers.JambaConfig(**sizes, **usual, **layers, num_experts=16))
    if job.skips_experts:
        return _switch_transformer()
    if job.moe:
        experts = dict(num_experts=16, num_experts_per_tok=1, moe_intermediate_size=8)
        return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, **usual, **experts))
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **usual))
    if job.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if not job.lora:
        return model
    from peft import LoraConfig, get_peft_model

    adapters = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = get_peft_model(model, adapters)
    # With an empty group, stock would crash before it could show any other defect.
    model.model.norm.requires_grad_(not job.only_adapters)
    return adapted


def _switch_transformer() -> torch.nn.Module:
    import transformers

    sizes = dict(vocab_size=VOCABULARY, d_model=WIDTH, d_kv=8, d_ff=8, num_heads=2, num_experts=16)
    layers = dict(num_layers=2, num_sparse_encoder_layers=1, num_decoder_layers=1, num_sparse_decoder_layers=0)
    usual = dict(dropout_rate=0.0, router_jitter_noise=0.0, decoder_start_token_id=0, use_cache=False)
    config = transformers.SwitchTransformersConfig(**sizes, **layers, **usual)
    return transformers.SwitchTransformersForConditionalGeneration(config)


class Bigrams(torch.nn.Module):
    """The model for a loop under accelerate, which may be installed without transformers."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = torch.nn.Embedding(VOCABULARY, WIDTH), torch.nn.Linear(WIDTH, VOCABULARY)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.embedding(input_ids[:, :-1]).tanh())
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())
