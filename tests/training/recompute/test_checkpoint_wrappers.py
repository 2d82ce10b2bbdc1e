"""Weights that have no storage, as packed and offloaded ones do not."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from training_subjects import assert_identical, gradients, language_model, stack, tokens, with_lora

from torch_tiers._base.notes import read_notes
from torch_tiers.integrations.huggingface.loss import use_chunked_loss
from torch_tiers.training import NoCheckpoint, RecomputeAll, checkpoint, estimate_checkpointing

fetched = []


class Elsewhere(torch.Tensor):
    """Views stay lazy, and any other op fetches a copy of the values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        self = cls._make_wrapper_subclass(cls, values.shape, values.stride(), dtype=values.dtype)
        self.stored = values
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func.is_view:
            return cls(func(args[0].stored, *args[1:]))
        return func(*tree_map_only(cls, cls.fetch, args), **kwargs or {})

    def fetch(self):
        values = self.stored.clone()
        fetched.append(weakref.ref(values.untyped_storage()))
        return values


def wrapped(model):
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.weight = nn.Parameter(Elsewhere(module.weight.detach()), requires_grad=False)
    return model


def frozen(model):
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.weight.requires_grad_(False)
    return model


@pytest.mark.parametrize("strategy", [NoCheckpoint(), RecomputeAll()], ids=repr)
def test_wrapped_weights_are_fetched_for_backward_and_never_kept_or_offloaded(strategy, tmp_path):
    def loss_of(model):
        loss = model(x).square().sum()
        assert not any(ref() for ref in fetched)
        return loss

    # The weights are large enough to be offloaded, and the activations are not.
    x, plain, model = torch.randn(2, 64), frozen(stack(3, width=64)), wrapped(stack(3, width=64))
    assert estimate_checkpointing(model, x) == estimate_checkpointing(plain, x)
    checkpoint(model, strategy, offload_activations=True, offload_folder=tmp_path)
    fetched.clear()
    assert_identical(gradients(model, loss_of), gradients(plain, loss_of))
    assert len(fetched) >= 2 * 6
    assert not any(ref() for ref in fetched)
    assert read_notes(model)["checkpoint"]["bytes_offloaded"] == 0


def test_adapters_train_over_wrapped_weights_and_a_wrapped_head():
    def loss_of(model):
        return model(input_ids=tokens(), labels=tokens()).loss

    base = use_chunked_loss(checkpoint(wrapped(language_model()), RecomputeAll()), "16KiB")
    found = gradients(with_lora(base), loss_of)
    torch.testing.assert_close(found, gradients(with_lora(language_model()), loss_of))
    assert read_notes(base)["loss"]["chunked"]
    assert not any(ref() for ref in fetched)
