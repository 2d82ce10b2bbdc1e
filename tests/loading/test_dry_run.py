import pytest
import torch
from torch import nn

from torch_tiers.loading.footprint.dry_run import NeedsData, dry_run, meta_twin
from torch_tiers.loading.footprint.live_bytes import with_heap_slack

MiB = 1 << 20


def test_it_counts_what_is_alive_at_once_and_allocates_none_of_it():
    net = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256))
    rows = 1 << 30
    x = torch.empty(rows, 256, device="meta")
    with dry_run(twin := meta_twin(net)) as counter:
        result = twin(x)
        assert counter.live_bytes == result.nbytes
    assert counter.peak_bytes == 2 * rows * 1024 * 4


def test_views_and_writes_in_place_count_nothing():
    with dry_run(nn.Identity()) as counter:
        x = torch.empty(MiB, device="meta")
        x.view(1024, -1).t()[3:].relu_()
    assert counter.peak_bytes == 4 * MiB


def test_code_may_branch_on_tokens_but_a_count_from_activations_is_never_guessed():
    with dry_run(nn.Identity()):
        assert int(torch.arange(5, device="meta").sum()) == 10
        activations = torch.empty(5, device="meta")
        assert not activations.isnan().any()
        with pytest.raises(NeedsData):
            int(activations.sum().long())


def test_a_meta_twin_keeps_ties_and_shares_no_hook_or_container():
    net, calls = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), []
    net[1].weight = net[0].weight
    net[0].register_forward_hook(lambda *_: calls.append(1))
    net.results = {}
    twin = meta_twin(net)
    twin.results["last"] = twin(torch.empty(4, device="meta"))
    assert twin[0].weight is twin[1].weight
    assert twin[0].weight.is_meta and not net[0].weight.is_meta
    assert not calls and not net.results


def test_a_loop_costs_more_for_each_turn_only_while_it_builds_a_graph():
    def peak_bytes(turns, has_graph):
        with dry_run(nn.Identity()) as counter, torch.set_grad_enabled(has_graph):
            state = torch.empty(4, device="meta", requires_grad=True)
            for _ in range(turns):
                state = state + 1
        return counter.peak_bytes

    assert peak_bytes(1000, False) == peak_bytes(10, False)
    # A node of torch's alone takes over 500 bytes.
    assert peak_bytes(1000, True) > peak_bytes(10, True) + 990 * 500


def test_results_that_a_loop_collects_each_spoil_the_hole_of_a_small_state():
    with dry_run(nn.Identity()) as counter:
        state, results = torch.empty(16384, device="meta"), []
        for _ in range(1000):
            state = state + 1
            results.append(state.sum())
    assert 900 * state.nbytes < with_heap_slack(counter.peak_bytes) < 1010 * state.nbytes
