import copy
import inspect
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from torch_tiers._base.mixins import add_mixin, has_mixin, remove_mixin
from torch_tiers.errors import TiersError


class Doubled(nn.Module):
    def forward(self, *args, **kwargs):
        return 2 * super().forward(*args, **kwargs)


class PlusOne:
    def forward(self, *args, **kwargs):
        return 1 + super().forward(*args, **kwargs)


class Named:
    def extra_repr(self):
        return "named"


def test_a_mixin_changes_one_module_and_keeps_its_name_keys_and_signature():
    layer, other, x = nn.Linear(2, 2), nn.Linear(2, 2), torch.ones(2)
    before = layer(x)
    add_mixin(layer, Doubled)
    add_mixin(layer, Doubled)
    assert torch.equal(layer(input=x), 2 * before)
    assert has_mixin(layer, Doubled) and not has_mixin(other, Doubled)
    assert str(type(layer)) == str(nn.Linear)
    assert list(layer.state_dict()) == ["weight", "bias"]
    assert inspect.signature(layer.forward) == inspect.signature(other.forward)
    assert "forward" not in vars(layer)


@pytest.mark.parametrize("order", list(itertools.permutations([Doubled, PlusOne, Named])))
def test_mixins_stack_and_come_off_in_any_order(order):
    module, left = nn.Identity(), {Doubled, PlusOne, Named}
    for mixin in (Doubled, Named, PlusOne):
        add_mixin(module, mixin)
    for mixin in order:
        assert module(5) == (10 if Doubled in left else 5) + (PlusOne in left)
        assert ("named" in repr(module)) == (Named in left)
        remove_mixin(module, mixin)
        left.remove(mixin)
    assert type(module) is nn.Identity


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]
)
def test_a_copy_keeps_the_mixins_and_loses_them_alone(duplicate):
    layer, x = nn.Linear(2, 2), torch.ones(2)
    before = layer(x)
    add_mixin(layer, Doubled)
    add_mixin(layer, PlusOne)
    twin = duplicate(layer)
    remove_mixin(twin, Doubled)
    assert torch.equal(twin(x), before + 1)
    assert torch.equal(layer(x), 2 * before + 1)


def test_a_mixin_under_another_librarys_subclass_is_not_half_removed():
    layer = nn.Linear(2, 2)
    add_mixin(layer, Doubled)
    parametrize.register_parametrization(layer, "weight", nn.Identity())
    with pytest.raises(TiersError, match="Undo that first"):
        remove_mixin(layer, Doubled)
    parametrize.remove_parametrizations(layer, "weight")
    remove_mixin(layer, Doubled)
    assert type(layer) is nn.Linear
