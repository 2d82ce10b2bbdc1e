import os
import sys
from unittest import mock

import pytest
import torch
import transformers
from torch.nn.parallel import DistributedDataParallel
from tuning_subjects import TOKENS, loss_of, streamed, train, with_lora

import torch_tiers as tt
from torch_tiers._base.notes import read_notes
from torch_tiers.integrations import distributed
from torch_tiers.quant.codecs import GridCodec

BATCHES = TOKENS[:12].view(3, 2, 2, -1)
SETTINGS = {"lr": 1e-3, "eps": 1e-4, "max_grad_norm": 0.1}
# Rounding a gradient to int8 would magnify the last bits, in which sums over ranks differ.
exact_backward = mock.patch.object(GridCodec, "multiplies_gradient", lambda *_: False)


def sharded(model):
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    for block in model.base_model.model.model.layers:
        distributed.fully_shard(block, mesh=mesh)
    return distributed.fully_shard(model, mesh=mesh)


def adapted(folder):
    return tt.checkpoint(with_lora(streamed(folder)), tt.RecomputeAll())


def whole(folder):
    return streamed(folder, "fp32")


CASES = {
    "ddp": (adapted, DistributedDataParallel),
    "ddp, unused": (adapted, lambda m: DistributedDataParallel(m, find_unused_parameters=True)),
    "fsdp2": (adapted, sharded),
    "ddp, every weight": (whole, DistributedDataParallel),
    "ddp, buckets": (whole, lambda m: DistributedDataParallel(m, gradient_as_bucket_view=True)),
}


def refusal(attempt):
    try:
        attempt()
    except tt.TiersError as error:
        return str(error)
    return None


@exact_backward
def run_rank(rank, folder, source):
    torch.set_num_threads(1)
    os.environ.update(TORCH_TIERS_CACHE=str(folder / "cache"), LOCAL_WORLD_SIZE="2")
    rendezvous = (folder / "store").as_uri()
    torch.distributed.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    found = {"converted": read_notes(streamed(source))["cache"]["written"]}
    for name, (make, wrap) in CASES.items():
        model = make(source)
        store = model.get_input_embeddings().weight._weight.blob.store
        model = wrap(model)
        weights = train(model, tt.AdamW(model.parameters(), **SETTINGS), BATCHES[:, rank])
        packed = sum(isinstance(weight, tt.QuantizedTensor) for weight in model.parameters())
        found[name] = weights, store.bytes_written, packed
    found["sharding every weight"] = refusal(lambda: distributed.fully_shard(whole(source)))
    model = DistributedDataParallel(with_lora(streamed(source, ("q4", "int8")[rank])))
    found["other bases"] = refusal(lambda: loss_of(model, TOKENS[:1]))
    torch.save(found, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tiny_lm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        torch.multiprocessing.spawn(run_rank, (folder, tiny_lm), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@exact_backward
def test_two_ranks_give_the_weights_of_one_process_with_the_doubled_batch(ranks, tiny_lm, case):
    model = CASES[case][0](tiny_lm)
    expected = train(model, tt.AdamW(model.parameters(), **SETTINGS), BATCHES.flatten(1, 2))
    for found in ranks:
        torch.testing.assert_close(found[case][0], expected, rtol=0, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["ddp", "fsdp2"])
def test_the_frozen_base_stays_packed_and_is_never_written(ranks, case):
    assert [found[case][1:] for found in ranks] == [(0, 3 * 7 + 1)] * 2


@pytest.mark.slow
def test_ranks_share_one_conversion(ranks):
    assert sorted(found["converted"] for found in ranks) == [False, True]


@pytest.mark.slow
def test_what_would_give_wrong_gradients_is_refused(ranks):
    assert all("offloaded and trainable" in found["sharding every weight"] for found in ranks)
    assert "differ from rank 0's" in ranks[1]["other bases"]


def test_ddp_is_told_of_frozen_weights_under_their_present_names(tiny_lm):
    model = with_lora(streamed(tiny_lm))
    ignored = set(model._ddp_params_and_buffers_to_ignore)
    for name, weight in model.named_parameters():
        assert (name in ignored) == isinstance(weight, tt.QuantizedTensor)
    assert not hasattr(tt.materialize(model), "_ddp_params_and_buffers_to_ignore")


def test_ddp_is_told_of_weights_that_came_through_tiers_config(tiny_lm):
    config = tt.TiersConfig("q4", context=32, training=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_lm, quantization_config=config)
    assert "model.layers.0.mlp.up_proj.weight" in set(model._ddp_params_and_buffers_to_ignore)
