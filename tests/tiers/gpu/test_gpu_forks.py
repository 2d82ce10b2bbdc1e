"""A forked child, which gets none of its parent's pinned RAM."""

import multiprocessing

import pytest
import torch
from gpu_subjects import assert_close, inputs, offloaded, stack

import torch_tiers as tt


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_weights_in_pinned_ram(machine, rig, tmp_path):
    net, twin = offloaded(stack(), policy=tt.OffloadToRam(0.03))

    def work():
        with pytest.raises(tt.TiersError, match="forked child cannot use"):
            tt.save(net, tmp_path / "saved")

    (child := multiprocessing.get_context("fork").Process(target=work)).start()
    child.join()
    assert child.exitcode == 0 and not (tmp_path / "saved").exists()
    with torch.no_grad():
        assert_close(net(inputs(3).to(rig.device)), twin(inputs(3)), 1e-4)
