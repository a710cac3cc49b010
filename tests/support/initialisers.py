"""Ways to initialise or load a model, each compared between zero.Init and plain PyTorch."""

import contextlib
import copy

import torch
from torch import nn
from torch.nn.init import orthogonal_, xavier_uniform_

CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 0.0,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1000},
}
TABLE = torch.arange(31.0 * 23).view(31, 23) / 100  # No rank's part ends at the end of a row, and the last is padded.
IDS = torch.arange(31)


def rank():
    return torch.distributed.get_rank()


def engine_for(net, config=CONFIG):
    import deepspeed

    return deepspeed.initialize(model=net, optimizer=torch.optim.SGD(net.parameters(), 0.1), config=config)[0]


def step(engine):
    engine.backward(engine(IDS))
    engine.step()


def plain_step(net):
    net(IDS).backward()
    torch.optim.SGD(net.parameters(), 0.1).step()
    net.zero_grad()


def with_zero(**settings):
    return {**CONFIG, "zero_optimization": {**CONFIG["zero_optimization"], **settings}}


def is_close(got, want):
    return torch.allclose(got, want, rtol=1e-4, atol=1e-5)


def zero_init(partitioned=True, config=CONFIG):
    import deepspeed

    return deepspeed.zero.Init(config_dict_or_path=config, dtype=torch.float32, enabled=partitioned)


def whole(param):
    import deepspeed

    with deepspeed.zero.GatheredParameters([param]):
        return param.detach().clone()


def weights(model):
    return {name: whole(param) for name, param in model.named_parameters()}


class Net(nn.Module):
    def __init__(self, write=lambda net: None):
        super().__init__()
        self.table, self.layer = nn.Embedding(31, 23, padding_idx=20), nn.Linear(23, 31)
        write(self)

    def forward(self, ids):
        return self.layer(self.table(ids)).square().mean()


def make_net(partitioned=True, write=lambda net: None, config=CONFIG):
    torch.manual_seed(0)
    with zero_init(partitioned, config):
        return Net(write)


def state():
    return {"table.weight": TABLE + 1, "layer.weight": TABLE.double(), "layer.bias": TABLE[:, 0]}


def without_grad(write):
    return torch.no_grad()(write)


def scale_rows(net):
    net.layer.weight.data[10:20] *= 3


def shift(net):
    net.layer.weight.data += TABLE


def assign(net):
    net.layer.weight.data = TABLE.clone()


def own_truncated_normal(net):
    net.layer.weight.data.uniform_(-0.9, 0.9).erfinv_().mul_(3).add_(1).clamp_(-2, 2)


def reset(net):
    nn.init.constant_(net.layer.weight, 5), nn.init.constant_(net.table.weight, 5)
    net.layer.reset_parameters(), net.table.reset_parameters()


EXACT = {
    "constant_": lambda net: nn.init.constant_(tensor=net.layer.weight, val=2),
    "zeros_ of .data": lambda net: nn.init.zeros_(net.layer.bias.data),
    "eye_": lambda net: nn.init.eye_(net.layer.weight),
    "fill_": without_grad(lambda net: net.layer.weight.fill_(3)),
    "copy_": lambda net: net.layer.weight.data.copy_(TABLE),
    "copy_ of a row": lambda net: net.layer.weight.detach().copy_(TABLE[3]),
    "copy_ of a parameter": lambda net: net.layer.weight.data.copy_(net.table.weight.data),
    "a row": lambda net: net.table.weight.data[15].zero_(),
    "a column": without_grad(lambda net: net.table.weight[:, 2].fill_(1)),
    "a mask": lambda net: net.table.weight.data.__setitem__(TABLE > 3, 7),
    "a view": lambda net: net.table.weight.data.view(-1)[300:400].fill_(1),
    "the transpose": lambda net: net.table.weight.data.T.copy_(TABLE.T),
    "a chunk": lambda net: net.table.weight.data.chunk(3)[1].zero_(),
    "*=": scale_rows,
    "+=": shift,
    ".data =": assign,
    "load": lambda net: net.load_state_dict(state()),
    "load a part": lambda net: net.load_state_dict({"layer.weight": TABLE, "other": TABLE}, strict=False),
    "load with assign": lambda net: net.load_state_dict({**state(), "layer.weight": TABLE + 0}, assign=True),
}
RANDOM = {
    "normal_": lambda net: nn.init.normal_(net.layer.weight, std=0.02),
    ".data.normal_": lambda net: net.layer.weight.data.normal_(1, 0.02),
    "trunc_normal_": lambda net: nn.init.trunc_normal_(net.layer.weight, std=3),
    "own truncated normal": own_truncated_normal,
    "kaiming_normal_": lambda net: nn.init.kaiming_normal_(net.layer.weight),
    "xavier_uniform_, imported early": lambda net: xavier_uniform_(net.layer.weight.data, gain=4),
    "orthogonal_": lambda net: orthogonal_(net.layer.weight, gain=5),
    "sparse_": lambda net: nn.init.sparse_(net.layer.weight, 0.5),
    "reset_parameters": reset,
}


def is_same_sample(got, want):
    """A large tensor must have the same mean, deviation and zeros, within what two draws differ by."""
    if got.shape != want.shape or not got.isfinite().all():
        return False
    if got.equal(want) or (got.numel() < 200 and want.std() > 0):
        return True
    close = abs(got.mean() - want.mean()) < 0.3 * want.std() and 0.75 < got.std() / want.std() < 1.33
    return bool(close and (got == 0).sum() == (want == 0).sum())


def differing(model, plain, is_same=torch.equal):
    wanted = weights(plain)
    return [name for name, got in weights(model).items() if not is_same(got, wanted[name])]


def in_parent(write, partitioned):
    return make_net(partitioned, write)


def afterwards(write, partitioned):
    write(net := make_net(partitioned))
    return net


@contextlib.contextmanager
def zero3_loading(partitioned=True):
    from transformers.integrations import deepspeed

    keep = deepspeed.HfDeepSpeedConfig(copy.deepcopy(CONFIG)) if partitioned else None
    try:
        yield keep
    finally:
        deepspeed.unset_hf_deepspeed_config()


def llama_config(**more):
    import transformers

    sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    return transformers.LlamaConfig(**sizes, **more)


def save_llama(folder):
    import transformers

    torch.manual_seed(1)
    transformers.LlamaForCausalLM(llama_config(initializer_range=0.5)).save_pretrained(folder)
    torch.distributed.barrier()


def transformers_recipes(folder):
    """Each builds a model. `folder` is that of save_llama()."""
    import deepspeed
    import peft
    import transformers
    from transformers import AutoModelForCausalLM as Auto

    def resized():
        model = Auto.from_pretrained(folder, initializer_range=0.5)
        model.resize_token_embeddings(96, **({"mean_resizing": False} if has_mean_resizing else {}))
        return model

    def adapter():
        model = peft.get_peft_model(Auto.from_pretrained(folder), peft.LoraConfig(r=8, target_modules=["q_proj"]))
        if transformers.integrations.is_deepspeed_zero3_enabled():
            deepspeed.zero.Init(module=model, config_dict_or_path=CONFIG, dtype=torch.float32)
        name = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
        peft.set_peft_model_state_dict(model, {name: torch.full((8, 32), 0.25)})
        return model

    has_mean_resizing = "mean_resizing" in transformers.PreTrainedModel.resize_token_embeddings.__code__.co_varnames
    gpt2 = transformers.GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2)
    return {
        "from_config": lambda: Auto.from_config(llama_config()),
        "from_config with padding": lambda: Auto.from_config(llama_config(pad_token_id=40)),
        "from_config of GPT-2": lambda: Auto.from_config(gpt2),
        "from_pretrained": lambda: Auto.from_pretrained(folder),
        "new head": lambda: transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=16),
        "resized embeddings": resized,
        "adapter": adapter,
    }
