"""Small models for the training tests, and a measure of memory that owes nothing to the package."""

import weakref

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    """Counts the storages that ops make inside the block, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = self.largest = 0
        self._seen = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {id(storage) for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            if id(storage) not in given and storage not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes):
        self.now += nbytes
        self.peak, self.largest = max(self.peak, self.now), max(self.largest, nbytes)


def _storages(tree):
    tensors = (leaf for leaf in tree_leaves(tree) if type(leaf) in (torch.Tensor, nn.Parameter))
    return [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta]


class Residual(nn.Module):
    def __init__(self, width=16, dropout=0.0):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.down(self.dropout(nn.functional.gelu(self.up(self.norm(x)))))


def stack(blocks=6, **options):
    torch.manual_seed(0)
    return nn.Sequential(*(Residual(**options) for _ in range(blocks)))


def gradients(model, loss_of):
    """The loss and every gradient of one seeded step."""
    model.zero_grad()
    torch.manual_seed(1)
    loss = loss_of(model)
    loss.backward()
    found = {name: weight.grad for name, weight in model.named_parameters()}
    return {"loss": loss.detach(), "next random number": torch.rand(()), **found}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def count_calls(modules):
    """A list with the number of times that each module has started since."""
    calls = [0] * len(modules)
    for index, module in enumerate(modules):
        module.register_forward_pre_hook(lambda *_, i=index: calls.__setitem__(i, calls[i] + 1))
    return calls


def language_model(kind="llama", **overrides):
    import transformers

    sizes = {
        "vocab_size": 300,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | overrides)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def tokens(batch=2, length=24):
    return torch.randint(3, 300, (batch, length), generator=torch.Generator().manual_seed(2))


def with_lora(model, **options):
    """`model` under adapters that do not start at zero, so that each half has a gradient."""
    import peft

    torch.manual_seed(0)
    options = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM", **options))
