import peft
import pytest
import torch
from tiny_models import build_tiny
from torch import nn
from twins import relative_error

import torch_tiers as tt

SIZES = {
    "mixtral": {"num_local_experts": 8, "intermediate_size": 1024},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 1024},
    "granitemoe": {"num_local_experts": 8, "intermediate_size": 1024},
}


@pytest.fixture(params=SIZES)
def folder(request, tmp_path):
    build_tiny(request.param, **SIZES[request.param])[0].save_pretrained(tmp_path)
    return tmp_path


def load(folder, **options):
    return tt.from_pretrained(folder, format="int8", context=32, **options)


@pytest.mark.parametrize("implementation", ["grouped_mm", "eager"])
@torch.no_grad()
def test_only_the_experts_that_were_picked_are_read(folder, implementation):
    resident, streamed = (
        load(folder, policy=policy, experts_implementation=implementation)
        for policy in (None, tt.OffloadToDisk(0))
    )
    for ids in (torch.arange(3, 30)[None], torch.tensor([[5]])):
        assert torch.equal(streamed(ids).logits, resident(ids).logits)
    before, tokens = tt.report(streamed).bytes_read, range(3, 11)
    for token in tokens:
        streamed(torch.tensor([[token]]))
    read_bytes = (tt.report(streamed).bytes_read - before) / len(tokens)
    picked_bytes = sum(p.nbytes for p in streamed.parameters() if p.ndim == 3) * 2 / 8
    other_bytes = sum(p.nbytes for p in streamed.parameters() if p.ndim == 2)
    assert picked_bytes <= read_bytes < 1.25 * (picked_bytes + other_bytes) < 2 * picked_bytes
    assert not tt.report(streamed).fallbacks
    assert (tt.report(streamed).hit_rate, tt.report(resident).hit_rate) == (0, 1)


def test_lora_on_the_attention_trains_through_streamed_experts(folder):
    ids, gradients = torch.arange(3, 30)[None], []
    for undo in (lambda model: model, tt.materialize):
        model = undo(load(folder, training=True, policy=tt.OffloadToDisk(0)))
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
        model(ids, labels=ids).loss.backward()
        gradients.append(
            torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
        )
    assert relative_error(*gradients) < 0.1


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(torch.randn(32, 256, 256))

    def forward(self, experts):
        return sum(torch.ones(256) @ self.stack[index].T for index in experts)


@torch.no_grad()
def test_hot_experts_become_resident_and_a_long_prompt_does_not_flush_them():
    net, hot = tt.offload(Routed(), ram="4MiB"), [3, 4, 18, 30]
    expected = net(hot)

    def bytes_read_by(experts):
        before = tt.report(net).bytes_read
        net(experts)
        return tt.report(net).bytes_read - before

    assert bytes_read_by(hot) > 0
    for _ in range(40):
        net(hot)
    for _ in range(20):
        net(range(32))
    assert bytes_read_by(hot) == 0 and torch.equal(net(hot), expected)
    assert "Expert hit rate" in str(tt.report(net))


@torch.no_grad()
def test_resident_experts_are_computed_while_the_others_arrive(monkeypatch):
    net = Routed()
    x, ends = torch.randn(32, 256), torch.arange(1, 33, dtype=torch.int32)
    expected = torch._grouped_mm(x, net.stack.transpose(1, 2), ends)
    blob = tt.offload(net, ram="4MiB").stack._weight.blob
    for _ in range(40):
        net([4, 18])
    pieces, at_hand = blob.pieces, []

    def noted(start, stop, use):
        at_hand.append(blob.holds(start, stop))
        return pieces(start, stop, use)

    monkeypatch.setattr(blob, "pieces", noted)
    assert torch.equal(torch._grouped_mm(x, net.stack.transpose(1, 2), ends), expected)
    assert at_hand == sorted(at_hand, reverse=True) and set(at_hand) == {True, False}
