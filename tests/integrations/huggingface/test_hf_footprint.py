"""The dry run against the bytes that torch's CPU allocator hands out to the real thing."""

import itertools
import logging

import pytest
import torch
import transformers
from budget_inputs import inputs_for
from tiny_models import ARCHITECTURES, build_tiny

import torch_tiers as tt
from torch_tiers.integrations.huggingface.load.workload import Workload, footprint
from torch_tiers.integrations.huggingface.scoring import use_chunked_scoring

MiB = 1 << 20
QUICK = ("llama", "gpt2", "mixtral", "mamba2", "t5", "bert", "resnet", "wav2vec2", "llava")
BATCH, CONTEXT = 8, 250


def allocated_peak(work):
    """The most that `work` has allocated at once, temporaries inside kernels included."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def assert_covers_closely(planned, used):
    """The plan also has room for kernels' code and scratch, which the allocator does not see."""
    assert used <= planned <= 1.3 * used + (torch.get_num_threads() + 6) * MiB


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in ARCHITECTURES]
)
def test_the_footprint_is_close_above_what_a_forward_pass_allocates(name):
    model, given = build_tiny(name)
    use_chunked_scoring(model)
    inputs, labels = inputs_for(model, BATCH, CONTEXT, picture_tokens=4)
    labels = labels if model.get_output_embeddings() is not None else {}
    if "decoder_input_ids" in given:
        inputs["decoder_input_ids"] = labels["labels"]
    with torch.no_grad():
        used = max(
            allocated_peak(lambda more=more: model(**inputs, **more)) for more in ({}, labels)
        )
    planned = footprint(model, Workload(BATCH, CONTEXT))
    assert not planned.is_bound
    assert_covers_closely(planned.peak_bytes, used)


def test_blocks_that_are_skipped_still_count_their_cache():
    model, _ = build_tiny("llama", num_hidden_layers=12)
    heads, width = 2, 16
    assert footprint(model, Workload(3, 100)).kv_bytes == 12 * 2 * 3 * heads * 100 * width * 4


def test_a_prompt_in_chunks_holds_the_whole_cache_and_only_the_activations_of_one():
    model, _ = build_tiny("llama", vocab_size=8000)
    whole = footprint(model, Workload(1, 1024))
    last = footprint(model, Workload(1, 1024, chunked_on=torch.device("cpu")))
    assert last.kv_bytes == whole.kv_bytes
    assert last.activation_bytes < whole.activation_bytes / 3


def test_an_example_with_larger_sound_is_covered():
    model, _ = build_tiny("wav2vec2")
    example = {"input_values": torch.randn(2, 40_000)}
    with torch.no_grad():
        used = allocated_peak(lambda: model(**example))
    assert footprint(model, Workload(2, 16)).peak_bytes < used
    assert_covers_closely(footprint(model, Workload(2, 16), example).peak_bytes, used)


def test_another_fused_attention_is_planned_as_torch_s_own_and_is_kept():
    usual, flex = (
        build_tiny("llama", attn_implementation=n)[0] for n in ("sdpa", "flex_attention")
    )
    assert footprint(flex, Workload(2, 200)) == footprint(usual, Workload(2, 200))
    assert flex.config._attn_implementation == "flex_attention"


class NeedsItsData(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, **options):
        output = super().forward(input_ids, **options)
        return output, torch.zeros(int(output.logits.abs().sum().long()) % 7)


def test_a_model_that_needs_its_data_gets_a_bound_and_the_plan_says_so(tmp_path):
    model, _ = build_tiny("llama")
    model.save_pretrained(tmp_path)
    plan = tt.plan(tmp_path, model_class=NeedsItsData, batch=BATCH, context=CONTEXT)
    with torch.no_grad():
        used = allocated_peak(lambda: model(**inputs_for(model, BATCH, CONTEXT)[0]))
    assert plan.kv_cache_bytes + plan.activation_bytes > used
    assert "a generous bound" in str(plan)
    assert "reads a count that depends on the data" in plan.activation_basis


def test_a_dry_run_leaves_the_model_the_generator_and_the_log_as_they_were(caplog, monkeypatch):
    model, inputs = build_tiny("gpt2")
    monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [caplog.handler])
    before, state = model(**inputs).logits, torch.get_rng_state()
    caplog.clear()
    footprint(model, Workload(2, 64, training=True))
    assert torch.equal(torch.get_rng_state(), state)
    assert not caplog.records
    assert torch.equal(model(**inputs).logits, before)


@pytest.mark.parametrize("options", [{}, {"num_items_in_batch": 77}])
def test_the_loss_without_gradients_is_the_same_and_needs_little_beyond_the_logits(options):
    model, _ = build_tiny("llama", vocab_size=16_000)
    ids = torch.randint(3, 16_000, (2, 200))
    labels = ids.masked_fill(ids % 3 == 0, -100)
    with torch.no_grad():
        expected = model(ids, labels=labels, **options)
        use_chunked_scoring(model)
        torch.testing.assert_close(model(ids, labels=labels, **options).loss, expected.loss)
        assert allocated_peak(lambda: model(ids, labels=labels)) < 1.25 * expected.logits.nbytes


@pytest.mark.parametrize("name", ["t5", "lfm2", "marian"])
def test_a_checkpoint_that_differs_from_its_config_loads_in_the_planned_budget(name, tmp_path):
    """As in flan-t5, a head that the config ties is stored apart. Marian stores no positions."""
    model, inputs = build_tiny(name, tie_word_embeddings=True, vocab_size=4000)
    if name != "marian":
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained(tmp_path)
    options = {"format": "q4", "context": 32, "batch": 2}
    options["ram"] = tt.plan(tmp_path, **options).least_ram_bytes
    type(model).from_pretrained(tmp_path, quantization_config=tt.TiersConfig(**options))
    loaded = tt.from_pretrained(tmp_path, **options)
    with torch.no_grad():
        cosine = torch.cosine_similarity(loaded(**inputs).logits, model(**inputs).logits, dim=-1)
    assert cosine.min() > 0.95


def test_a_table_that_the_model_caches_is_not_left_without_data():
    model, _ = build_tiny("beit", image_size=208)
    assert not footprint(model, Workload(1, 1)).is_bound
    assert model(pixel_values=torch.randn(1, 3, 208, 208)).logits.isfinite().all()
    bias = next(m for m in model.modules() if hasattr(m, "generate_relative_position_index"))
    assert not bias.generate_relative_position_index((26, 26)).is_meta
