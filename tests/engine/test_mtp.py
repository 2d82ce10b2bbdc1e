"""A checkpoint's head for multi-token prediction guesses as transformers' does, in the budget."""

import contextlib
import copy
import gc
import json
import pickle
from types import SimpleNamespace

import pytest
import torch
import transformers
from answers import Answer, answer, finish, living_sequences, scheduler_of, tokens
from decoders import error
from mtp_models import HEADED, head_states, save, with_head
from safetensors.torch import load_file, save_file

import torch_tiers as tt
from torch_tiers.engine.drafters import Node, mtp, small_model
from torch_tiers.engine.engine import Engine
from torch_tiers.engine.scheduler import Scheduler
from torch_tiers.engine.speculation import speculation
from torch_tiers.engine.speculation.speculation import Speculation
from torch_tiers.fusion import executor
from torch_tiers.integrations.huggingface.convert import convert
from torch_tiers.integrations.huggingface.source import mtp_skeleton

PROMPT = torch.tensor([tokens(9, 0)])
USUAL = "qwen3.5", "deepseek_v3"
OPTIONS = {"format": "int8", "context": 64}
# These round so little that logits can be compared with those of floats.
EXACT = OPTIONS | {"format": "fp16", "dtype": torch.float16}


@pytest.fixture(autouse=True)
def wide_trees(monkeypatch):
    costs = dict.fromkeys(speculation._FIRST_COSTS, (16, 0.02))
    monkeypatch.setattr(speculation, "_FIRST_COSTS", costs)
    monkeypatch.setattr(executor, "_fast_in_torch", frozenset)  # Prompts stay native.


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """The folder, and transformers' model and head."""
    model, head = with_head()
    return save(tmp_path_factory.mktemp("headed"), model, head), model, head


@pytest.fixture
def looks(monkeypatch):
    """Each node that the head looks past: the real tokens, the guesses after them, its logits."""
    seen, rows = [], []
    look, likeliest = mtp.MtpHead.look_past, small_model.likeliest

    def noting(self, nodes):
        look(self, nodes)
        for sequence in dict.fromkeys(node.sequence for node in nodes):
            for node in (each for each in nodes if each.sequence is sequence):
                seen.append((sequence.tokens.tolist(), guessed(node), rows.pop(0)))

    def keeping(row, temperature):
        rows.append(torch.tensor(row))
        return likeliest(row, temperature)

    monkeypatch.setattr(mtp.MtpHead, "look_past", noting)
    monkeypatch.setattr(small_model, "likeliest", keeping)
    return seen


def guessed(node: Node):
    return [] if node.parent is None else [*guessed(node.parent), node.token]


@torch.no_grad()
def expected_logits(model, head, real, guesses, start=0):
    """transformers' head, chained on its own states. It sees the tokens after `start`."""
    ids = torch.tensor([real + guesses])
    states = model.model(ids[:, : len(real) - 1]).last_hidden_state[:, start:]
    for end in range(len(real), ids.shape[1] + 1):
        last = head_states(head, ids[:, start + 1 : end], states)[:, -1:]
        states = torch.cat([states, last], dim=1)
    return model.lm_head(last)[0, 0]


def assert_as_transformers(looks, model, head, start=lambda real: 0, limit=0.03):
    some = looks[:: len(looks) // 12 + 1]
    errors = [error(row, expected_logits(model, head, x, y, start(x))) for x, y, row in some]
    assert max(errors) < limit


def written(model, count=12):
    return model.generate(PROMPT, max_new_tokens=count, eos_token_id=None).tolist()


def head_note(model):
    return tt.report(model).notes.get("mtp_head")


def drafting(model):
    return scheduler_of(model, 6, Speculation.of(Engine.of(model)))


@pytest.mark.parametrize(
    "family", [x if x in USUAL else pytest.param(x, marks=pytest.mark.slow) for x in HEADED]
)
def test_a_chained_head_has_transformers_logits_and_changes_no_token(family, tmp_path, looks):
    model, head = with_head(family)
    ours = tt.from_pretrained(folder := save(tmp_path, model, head), **EXACT)
    assert written(ours) == written(tt.from_pretrained(folder, speculate=False, **EXACT))
    assert head_note(ours) == "in use"
    assert max(len(guesses) for _, guesses, _ in looks) >= 2
    assert_as_transformers(looks, model, head)
    assert ours.state_dict().keys() == model.state_dict().keys()


def test_the_head_follows_each_request_of_a_batch_and_starts_after_a_reused_prefix(qwen, looks):
    folder, model, head = qwen
    scheduler = drafting(ours := tt.from_pretrained(folder, **EXACT))
    plain = tt.from_pretrained(folder, speculate=False, **EXACT)
    alone = Scheduler(Engine.of(plain), 1)
    prompts = [tokens(n, n) for n in (5, 150, 30, 6, 7, 8)]
    for _ in range(2):
        looks.clear()
        asked = [Answer(scheduler, prompt, 8) for prompt in prompts]
        finish(scheduler)
        assert [each.tokens for each in asked] == [answer(alone, x, 8).tokens for x in prompts]
        reused = {each.prompt[0]: each.sequence.reused for each in asked}
        assert {real[0] for real, _, _ in looks} == reused.keys()
        assert_as_transformers(looks, model, head, lambda real, at=reused: at[real[0]])
        prompts = [each.prompt + each.tokens + tokens(4, 1) for each in asked]
    assert all(reused.values()) and head_note(ours) == "in use"


def test_the_head_starts_again_from_the_last_states_when_its_context_is_full(
    qwen, looks, monkeypatch
):
    monkeypatch.setattr(mtp, "_LONGEST_CONTEXT", 12)
    folder, model, head = qwen
    written(tt.from_pretrained(folder, **EXACT), 20)
    start = 0
    for real, _, row in (each for each in looks if not each[1]):
        if not start or len(real) - 1 - start > 12:
            start = len(real) - 1 - 6
        assert error(row, expected_logits(model, head, real, [], start)) < 0.03
    assert start > 12


def test_a_model_that_also_sees_has_its_head_under_transformers_own_loader(qwen, tmp_path, looks):
    _, model, head = qwen
    eyes = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=model.config.to_dict(), vision_config=eyes | {"out_hidden_size": 128}
    )
    whole = transformers.Qwen3_5ForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = model.model, model.lm_head
    ours = type(whole).from_pretrained(
        save(tmp_path, whole, head),
        dtype=torch.float16,
        quantization_config=tt.TiersConfig(format="fp16", context=64),
    )
    written(ours, 4)
    assert_as_transformers(looks, model, head)


def test_the_heads_cache_dies_with_its_sequence(qwen):
    written(model := tt.from_pretrained(qwen[0], **OPTIONS))
    gc.collect()
    gc.disable()
    try:
        before = living_sequences()
        written(model)
        assert living_sequences() == before
    finally:
        gc.enable()
    assert head_note(model) == "in use"


@pytest.mark.parametrize("target", ["packed", "floats", "file.gguf"])
@pytest.mark.parametrize("way", [pytest.param("convert", marks=pytest.mark.slow), "save"])
@pytest.mark.filterwarnings("ignore:.*tokenizer", "ignore:GGUF cannot hold")
def test_the_head_survives_being_written(qwen, way, target, tmp_path, looks):
    (folder, model, head), path = qwen, tmp_path / target
    format = "fp32" if target == "floats" else "int8"
    if way == "convert":
        convert(folder, path, format=format)
    elif target == "file.gguf":
        tt.save(tt.from_pretrained(folder, **OPTIONS), path)
    else:
        tt.from_pretrained(folder, format=format).save_pretrained(path)
    written(tt.from_pretrained(path, **EXACT if target == "floats" else {"context": 64}), 4)
    # A wrong weight gives errors near 1.
    assert_as_transformers(looks, model, head, limit=0.03 if target == "floats" else 0.2)
    if target == "floats":
        original, saved = (load_file(each / "model.safetensors") for each in (folder, path))
        assert all(saved[name].equal(x) for name, x in original.items() if "mtp" in name)
    elif target == "packed":
        tt.load(transformers.AutoModelForCausalLM.from_config(model.config), path)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["packed", "file.gguf"])
@pytest.mark.parametrize("family", HEADED)
@pytest.mark.filterwarnings("ignore:.*tokenizer", "ignore:GGUF cannot hold")
def test_each_familys_head_is_converted_and_llama_cpp_takes_the_file(
    family, target, tmp_path, looks
):
    model, head = with_head(family)
    folder, path = save(tmp_path / "original", model, head), tmp_path / target
    if target == "packed":
        convert(folder, path, format="int8")
        written(tt.from_pretrained(folder, **OPTIONS), 4)
        count = len(looks)
        written(tt.from_pretrained(path, context=64), 4)
        assert torch.equal(looks[0][2], looks[count][2])
        return
    import llama_cpp

    convert(folder, path, format="fp32")
    written(tt.from_pretrained(path, **EXACT), 4)
    assert_as_transformers(looks, model, head)
    with contextlib.closing(llama_cpp.Llama(str(path), logits_all=True, verbose=False)) as peer:
        peer.eval(PROMPT[0].tolist())
        theirs = torch.tensor(peer.scores[: PROMPT.shape[1]])
    assert error(theirs, model(PROMPT).logits[0].detach()) < 0.03


def test_the_plan_counts_the_head_which_takes_only_room_that_is_spare(tmp_path):
    folder = save(tmp_path, *with_head(intermediate_size=8192))
    plain, both = (tt.plan(folder, speculate=x, **OPTIONS) for x in (False, True))
    stored = load_file(folder / "model.safetensors")
    head_bytes = sum(tensor.numel() for name, tensor in stored.items() if "mtp" in name)
    assert both.weight_bytes - plain.weight_bytes == pytest.approx(head_bytes, rel=0.1)
    assert both.formats.items() > plain.formats.items()

    def is_resident(ram):
        return not tt.plan(folder, speculate=False, ram=ram, **OPTIONS).disk_bytes

    steps = range(plain.least_ram_bytes, 1 << 30, 2 << 20)
    for ram, reason in (
        (plain.least_ram_bytes, "no room"),
        (next(filter(is_resident, steps)), "disk"),
    ):
        assert tt.plan(folder, ram=ram, **OPTIONS).weight_bytes == plain.weight_bytes
        assert reason in head_note(tt.from_pretrained(folder, ram=ram, **OPTIONS))


@pytest.mark.slow
def test_a_streamed_model_streams_its_head(tmp_path, looks):
    kinds = ["linear_attention", "full_attention"] * 3
    model, head = with_head(intermediate_size=8192, num_hidden_layers=6, layer_types=kinds)
    plan = tt.plan(folder := save(tmp_path, model, head), **OPTIONS)
    rows = []
    for ram in None, plan.least_ram_bytes + plan.weight_bytes // 2:
        written(ours := tt.from_pretrained(folder, ram=ram, **OPTIONS), 4)
        rows.append(looks[0][2])
        looks.clear()
    assert tt.report(ours).disk_bytes > 0 and torch.equal(*rows)


@pytest.mark.parametrize(("dropped", "note"), [("mtp.", None), ("mtp.norm", "no norm.weight")])
def test_a_model_whose_head_is_gone_or_damaged_runs_without(qwen, dropped, note, tmp_path):
    qwen[1].save_pretrained(tmp_path)
    tensors = load_file(qwen[0] / "model.safetensors")
    kept = {name: x for name, x in tensors.items() if not name.startswith(dropped)}
    save_file(kept, tmp_path / "model.safetensors", {"format": "pt"})
    written(model := tt.from_pretrained(tmp_path, **OPTIONS), 3)
    assert head_note(model) is None if note is None else note in head_note(model)


@pytest.mark.parametrize("way", ["cached", "uncached", "converted"])
def test_a_head_that_cannot_be_packed_is_left_out(way, tmp_path):
    model, head = with_head()
    head.layers[0].eh_proj.weight.data[3, 5] = torch.nan
    folder = save(tmp_path / "original", model, head)
    if way == "converted":
        with pytest.warns(tt.TiersWarning, match="left out, since mtp.fc.weight is not finite"):
            convert(folder, folder := tmp_path / "packed", format="int8")
    ours = tt.from_pretrained(folder, disk=0 if way == "uncached" else None, **OPTIONS)
    assert written(ours, 3) == written(tt.from_pretrained(folder, speculate=False, **OPTIONS), 3)
    assert way == "converted" or "not used: mtp.fc.weight" in head_note(ours)


def test_an_fp8_model_with_a_head_is_planned_from_its_config(tmp_path):
    config = with_head("deepseek_v3")[0].config.to_dict() | {"dtype": "float32"}
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    plain, both = (tt.plan(tmp_path, speculate=x, context=64) for x in (False, True))
    assert "fp8" in plain.formats.values() and both.weight_bytes > plain.weight_bytes


@pytest.mark.parametrize("kind", ["deepseek_v4", "hy_v4", "dots3_note_text", "qwen4_exp_text"])
def test_a_declared_head_of_another_kind_is_refused_in_words(kind):
    config = transformers.AutoConfig.for_model(kind)
    model = SimpleNamespace(config=config, dtype=torch.float32, is_remote_code=lambda: False)
    with pytest.raises(tt.FormatError):
        mtp_skeleton._construct(model)


def test_a_copy_shares_the_head_and_another_budget_drops_it(qwen):
    expected = written(model := tt.from_pretrained(qwen[0], **OPTIONS))
    assert written(twin := copy.deepcopy(model)) == expected and head_note(twin) == "in use"
    assert written(pickle.loads(pickle.dumps(model))) == expected
    assert written(tt.offload(model, ram="200MiB")) == expected
    assert "another budget" in head_note(model)
    assert head_note(tt.materialize(twin)) is None


def walks(count, length):
    """Texts in which a token follows from the two before it."""
    ids = torch.randint(0, 23, (count, 2))
    while ids.shape[1] < length:
        ids = torch.cat([ids, (5 * ids[:, -1:] + 3 * ids[:, -2:-1] + 1) % 23], dim=1)
    return ids + 3


@pytest.mark.slow
def test_a_trained_head_settles_several_tokens_a_pass(tmp_path):
    with torch.inference_mode(False), torch.enable_grad():
        kinds = ["full_attention"] * 2
        model, head = with_head(initializer_range=0.02, layer_types=kinds)
        optimizer = torch.optim.AdamW([*model.parameters(), *head.layers.parameters()], 2e-3)
        for _ in range(400):
            ids = walks(16, 24)
            states, loss = model.model(ids[:, :-1]).last_hidden_state, 0
            for depth in range(3):  # The model, its head, and the head on its own states.
                states = head_states(head, ids[:, depth:-1], states[:, :-1]) if depth else states
                logits = model.lm_head(states[:, 1:]).mT
                loss += torch.nn.functional.cross_entropy(logits, ids[:, depth + 2 :])
            loss.backward()
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
            optimizer.step()
            optimizer.zero_grad()
    text = walks(1, 24)
    notes = {}
    save(tmp_path / "headed", model, head)
    model.save_pretrained(tmp_path / "bare")
    for name in "headed", "bare":
        ours = tt.from_pretrained(tmp_path / name, **OPTIONS)
        assert ours.generate(text[:, :3], max_new_tokens=21, eos_token_id=None).equal(text)
        notes[name] = tt.report(ours).notes["engine"]
    assert notes["headed"]["passes"] <= 7 < notes["bare"]["passes"]
    assert notes["headed"]["drafters"]["mtp"]["accepted"] > 12
