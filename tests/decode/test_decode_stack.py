"""A step of decoding runs all blocks at once, and nothing but its speed shows that."""

import pytest
import torch
import transformers
from decoders import FAMILIES, assert_as_good, each_attention, floats, in_steps, note, pair, tokens
from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.models.llama import modeling_llama

import torch_tiers as tt


def block_by_block(model):
    return next(m for m in model.modules() if isinstance(m, nn.ModuleList))[
        0
    ].register_forward_hook(lambda *_: None)


def step(model, ids):
    return in_steps(model, ids, [ids.shape[1] - 1, 1])[:, -1]


@pytest.mark.parametrize(("family", "attention"), each_attention(FAMILIES))
def test_the_bits_are_those_of_the_blocks_one_by_one(family, attention):
    fused, _ = pair(family, "q4", torch.bfloat16, attn_implementation=attention)
    ids, mask, sizes = tokens(2, 14), torch.ones(2, 14, dtype=torch.long), [4] + [1] * 10
    mask[1, :2] = 0
    with block_by_block(fused):
        expected = in_steps(fused, ids, sizes, mask)
    assert note(fused)["whole_stack_steps"] == 0
    assert torch.equal(in_steps(fused, ids, sizes, mask), expected)
    assert note(fused)["whole_stack_steps"] == 10


def test_a_window_holds_with_a_cache_that_keeps_everything():
    (fused, _), ids = pair("mistral"), tokens(1, 20)
    assert torch.equal(
        in_steps(fused, ids, 1, cache=transformers.DynamicCache()), fused(ids).logits
    )


def swap_blocks(stack):
    stack.layers[0], stack.layers[1] = stack.layers[1], stack.layers[0]


CHANGES = {
    "weight": lambda stack: stack.layers[1].mlp.up_proj.weight.data.neg_(),
    "format": lambda stack: tt.quantize(stack.layers[1], "q4"),
    "norm": lambda s: setattr(s.layers[1].input_layernorm.weight, "data", torch.randn(128)),
    "bias": lambda s: setattr(s.layers[1].mlp.down_proj, "bias", nn.Parameter(torch.randn(128))),
    "setting": lambda stack: setattr(stack.layers[1].self_attn, "scaling", 1.0),
    "module": lambda stack: setattr(stack.layers[1].mlp, "act_fn", nn.GELU()),
    "last norm": lambda stack: setattr(stack, "norm", nn.Tanh()),
    "fewer blocks": lambda stack: setattr(stack.config, "num_hidden_layers", 1),
    "removed block": lambda stack: stack.layers.pop(1),
    "swapped blocks": swap_blocks,
    "patched block": lambda stack: setattr(stack.layers[1], "forward", lambda x, **_: x),
    "hook": lambda s: s.layers[1].mlp.register_forward_hook(lambda _, __, out: -out),
    "embedding hook": lambda s: s.embed_tokens.register_forward_hook(lambda _, __, out: -out),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_takes_effect(change):
    (fused, _), ids = pair(), tokens()
    before = step(fused, ids)
    assert note(fused)["whole_stack_steps"] == 1
    CHANGES[change](fused.model)
    after = step(fused, ids)
    assert not torch.equal(after, before)
    with block_by_block(fused):
        assert torch.equal(after, step(fused, ids))


def test_a_stack_that_does_more_than_the_pattern_runs_its_own_code(monkeypatch):
    def doubled(self, **options):
        output = original(self, **options)
        output.last_hidden_state = 2 * output.last_hidden_state
        return output

    (fused, _), ids, original = pair(), tokens(), modeling_llama.LlamaModel.forward
    before = step(fused, ids)
    monkeypatch.setattr(modeling_llama.LlamaModel, "forward", doubled)
    assert torch.equal(step(fused, ids), 2 * before)
    assert note(fused)["ordinary_calls"] == {}


def test_a_stack_that_works_between_its_blocks_runs_its_own_code(monkeypatch):
    def forward(self, input_ids, cache, **_):
        x = self.embed_tokens(input_ids)
        angles = self.rotary_emb(x, position_ids=torch.zeros(1, 1))
        for block in self.layers:
            x = block(x, position_embeddings=angles, cache=cache) * 2
        return BaseModelOutputWithPast(last_hidden_state=self.norm(x), cache=cache)

    monkeypatch.setattr(modeling_llama.LlamaModel, "forward", forward)
    ids, (fused, ordinary) = tokens(2, 3), pair()
    assert_as_good(
        fused, ordinary, lambda m: in_steps(m, ids, 1, cache=transformers.DynamicCache())
    )
    assert note(fused)["whole_stack_steps"] == 0


def test_weights_may_leave_memory_between_steps(tmp_path):
    (fused, _), ids = pair(hidden_size=512, intermediate_size=4096), tokens()
    expected = step(fused, ids)
    tt.offload(fused, ram="8MiB", offload_folder=tmp_path)
    assert torch.equal(step(fused, ids), expected)
    assert note(fused)["whole_stack_steps"] == 2


def test_hidden_states_of_each_step_are_still_given():
    options = {"output_hidden_states": True, "return_dict_in_generate": True}
    fused, _ = pair()
    output = fused.generate(tokens(), max_new_tokens=3, **options)
    assert [len(states) for states in output.hidden_states] == [3, 3, 3]
    fused.generate(tokens(), max_new_tokens=3)
    assert note(fused)["whole_stack_steps"] == 2


def test_a_bare_stack_keeps_its_class():
    stack = tt.optimize(tt.quantize(floats().model, "q4"))
    assert type(stack) is transformers.LlamaModel
    assert note(stack)["fused_blocks"] == 2
