"""A prefix is reused for as long as the model is the same, by later processes too."""

import copy
import errno
import gc
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
import weakref

import peft
import pytest
import torch
import transformers
from answers import Answer, answer, finish, load, scheduler_of, tokens
from causal_models import build
from servers import generated

import torch_tiers as tt
from torch_tiers.cli import main
from torch_tiers.engine.engine import Engine
from torch_tiers.engine.prefill.chunks import forget_longest
from torch_tiers.storage import StoredWriter
from torch_tiers.storage.direct import DirectFile

WIDE = {"head_dim": 128, "hidden_size": 256, "max_position_embeddings": 4096}
PROMPT = tokens(100, 0)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return load(tmp_path_factory.mktemp("model"), config=WIDE).name_or_path


@pytest.fixture
def start(source, tmp_path):
    """Each call is a restart."""
    return lambda **options: tt.from_pretrained(
        source, **{"format": "int8", "prompt_cache": tmp_path / "prompts"} | options
    )


def note(model):
    return tt.report(model).notes["engine"]


def reused(model, prompt=PROMPT, **options):
    """The tokens that `generate` has not computed. It must write what transformers' loop does."""
    ids, before = torch.tensor([prompt]), Engine.of(model).note["reused_tokens"]
    options |= {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None}
    found = model.generate(ids, **options)
    if archive := Engine.of(model).pool.archive:
        archive.wait()
    if "logits_processor" not in options:
        forget_longest(model)
        assert found[0, len(prompt) :].tolist() == generated(model, prompt, 4, eos_token_id=None)
    return Engine.of(model).note["reused_tokens"] - before


def entries(tmp_path):
    return sorted((tmp_path / "prompts").glob("*.prefix.safetensors"), key=lambda x: x.name[33:])


def block(model):
    return model.model.layers[0]


CHANGES = {
    "a weight": lambda model: block(model).mlp.up_proj.weight.mul_(2),
    "a weight's data": lambda model: block(model).mlp.up_proj.weight.data[3].zero_(),
    "a norm's data": lambda model: block(model).input_layernorm.weight.data.neg_(),
    "a buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
    "a setting": lambda model: setattr(block(model).self_attn, "scaling", 1.0),
    "the config": lambda model: model.config.rope_parameters.update(rope_theta=5.0),
    "a module": lambda model: setattr(block(model).mlp, "act_fn", torch.nn.ReLU()),
    "a hook": lambda model: model.model.register_forward_pre_hook(lambda *_: None),
}


@pytest.mark.parametrize("optimize", [True, False], ids=["native", "module"])
def test_no_prefix_outlasts_a_change_to_the_model(start, optimize):
    model = start(optimize=optimize)
    assert (reused(model), reused(model)) == (0, 99)
    assert note(model)["runner"] == ("native" if optimize else "module")
    for name, change in CHANGES.items():
        change(model)
        assert reused(model) == 0, name
        # After these two, no probe shows that the model can go on from a part of a prompt.
        assert name in ("a module", "a hook") or reused(model) == 99, name
    assert reused(model) == 0


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, tt.AdamW])
def test_no_prefix_outlasts_a_training_step(start, optimizer):
    model, ids = start(format="fp32", prompt_cache=True), torch.tensor([PROMPT])
    stepper = optimizer([block(model).mlp.up_proj.weight.requires_grad_()], lr=0.1)
    for _ in range(2):
        assert (reused(model), reused(model)) == (0, 99)
        with torch.enable_grad():
            model(ids, labels=ids).loss.backward()
        stepper.step()
    assert reused(model) == 0


def adapted(model):
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def test_each_state_of_an_adapter_has_its_own_prefixes(start):
    tuned = adapted(model := start(prompt_cache=True))
    assert reused(model) == 0
    with tuned.disable_adapter():
        assert (reused(model), reused(model)) == (0, 99)
    assert reused(model) == 99
    block(model).self_attn.v_proj.set_scale("default", 3)
    assert reused(model) == 0
    block(model).self_attn.v_proj.lora_B["default"].weight.data.neg_()
    assert reused(model) == 0


@pytest.mark.parametrize("optimize", [True, False], ids=["native", "module"])
@pytest.mark.parametrize("change", ["switch", "write", "harmless"])
def test_a_change_that_is_undone_during_an_answer_spoils_its_prefix(start, optimize, change):
    tuned = adapted(model := start(prompt_cache=True, optimize=optimize))
    scheduler, norm = scheduler_of(model), block(model).input_layernorm
    first = Answer(scheduler, PROMPT, 8)
    with scheduler.working():
        scheduler.advance()
        if change == "switch":
            with tuned.disable_adapter():
                scheduler.advance()
        elif change == "write":
            norm.weight.neg_()
            scheduler.advance()
            norm.weight.neg_()
        else:
            torch.nn.Identity().register_forward_hook(print)
            norm.variance_epsilon += 0.0
    finish(scheduler)
    assert reused(model, PROMPT + first.tokens) == (107 if change == "harmless" else 0)


def test_only_the_prompt_is_kept_where_the_users_code_runs_between_tokens(start):
    model = start(prompt_cache=True)

    def flip(ids, scores):
        if ids.shape[1] in (101, 102):
            block(model).input_layernorm.weight.data.neg_()
        return scores.index_fill(1, torch.tensor([7]), 1e9)

    reused(model, logits_processor=[flip])
    assert reused(model, PROMPT + [7] * 4) == 100


@pytest.mark.parametrize("optimize", [True, False], ids=["native", "module"])
def test_a_rotary_module_that_writes_to_itself_loses_no_prefix(tmp_path, optimize):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    config = {"rope_parameters": rope, "max_position_embeddings": 120}
    model = load(tmp_path, config=config, prompt_cache=True, optimize=optimize)
    assert [reused(model, tokens(count, 0)) for count in (100, 150, 100)] == [0, 0, 99]


def test_a_callers_cache_of_other_layers_shares_nothing(tmp_path):
    model = load(tmp_path, "gemma2", prompt_cache=True)
    counts = [reused(model, past_key_values=transformers.DynamicCache()) for _ in range(2)]
    assert [*counts, reused(model), reused(model)] == [0, 0, 0, 92]


def test_a_restart_reuses_only_what_the_same_model_and_key_computed(start, tmp_path):
    first, second = start(), start()
    assert (reused(first), tt.report(first).bytes_read) == (0, 0)
    assert (reused(second), note(second)["loaded_tokens"]) == (99, 99)
    assert (reused(start(), [*PROMPT[:70], 9]), note(second)["stored_bytes"]) == (70, 0)
    assert answer(scheduler_of(second), PROMPT, 2, owner="sk-secret").sequence.reused == 0
    Engine.of(second).pool.archive.wait()
    assert answer(scheduler_of(start()), PROMPT, 2, owner="sk-secret").sequence.reused == 99
    assert (tmp_path / "prompts").stat().st_mode & 0o777 == 0o700
    for path in entries(tmp_path):
        assert path.stat().st_mode & 0o777 == 0o600
        assert b"secret" not in path.name.encode() + path.read_bytes()


@pytest.mark.slow
def test_the_next_turn_writes_none_of_its_earlier_pages(start):
    reused(first := start(), tokens(3000, 0))
    second = start()
    assert reused(second, tokens(3040, 0)) >= 3000
    assert 0 < note(second)["stored_bytes"] < note(first)["stored_bytes"] / 6
    assert reused(start(), tokens(3040, 0)) == 3039


@pytest.mark.slow
@pytest.mark.parametrize(
    "other", [{"format": "q4"}, {"format": None}, {"kv_format": "int8"}, {"optimize": False}]
)
def test_models_that_differ_share_a_folder_and_no_prefix(start, other):
    assert [reused(start(**options)) for options in ({}, other, other, {})] == [0, 0, 99, 99]


def flip_byte(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


DAMAGES = {
    "header": lambda path, _: flip_byte(path, 300),
    "page": lambda path, _: flip_byte(path, path.stat().st_size // 3),
    "truncated": lambda path, _: os.truncate(path, 10_000),
    "garbage": lambda path, _: path.write_bytes(pickle.dumps(print)),
    "another entry": lambda path, other: shutil.copy(other, path),
}


def test_a_damaged_entry_is_computed_again_and_replaced(start, tmp_path):
    prompts, first = [[3 + at, *PROMPT[1:]] for at in range(len(DAMAGES) + 1)], start()
    for prompt in prompts:
        reused(first, prompt)
    *paths, other = entries(tmp_path)
    for damage, path in zip(DAMAGES.values(), paths, strict=True):
        damage(path, other)
    second, third = start(), start()
    assert [reused(second, prompt) for prompt in prompts] == [0] * len(DAMAGES) + [99]
    assert [reused(third, prompt) for prompt in prompts] == [99] * len(prompts)
    assert [note(each)["unusable_entries"] for each in (second, third)] == [len(DAMAGES), 0]


@pytest.mark.slow
def test_the_idlest_entries_leave_a_full_folder_and_other_files_never_do(start, tmp_path):
    reused(start())
    most_bytes = 3 * entries(tmp_path)[0].stat().st_size
    (mine := tmp_path / "prompts" / "mine.prefix.safetensors").write_bytes(bytes(most_bytes))
    for seed in 1, 2, 0, 3:
        reused(model := start(prompt_cache_size=most_bytes), tokens(100, seed))
    reused(model, tokens(3000, 4))
    assert "larger than" in note(model)["prefix_not_kept"]
    assert len(entries(tmp_path)) == 4 and mine.exists()
    model = start()
    assert [reused(model, tokens(100, seed)) for seed in range(4)] == [99, 0, 99, 99]


def test_a_full_disk_fails_no_answer_and_leaves_no_file(start, tmp_path, monkeypatch):
    reused(model := start())
    before = [*(tmp_path / "prompts").iterdir()]

    def fail(*_):
        raise OSError(errno.ENOSPC, "No space")

    with monkeypatch.context() as patch:
        patch.setattr(DirectFile, "write_blocks", fail)
        reused(model, tokens(100, 1))
    assert "No space" in note(model)["prefix_not_kept"]
    assert [*(tmp_path / "prompts").iterdir()] == before and reused(start()) == 99


def test_a_slow_disk_holds_up_no_answer(start, tmp_path, monkeypatch):
    scheduler, go, commit = scheduler_of(start()), threading.Event(), StoredWriter.commit
    monkeypatch.setattr(StoredWriter, "commit", lambda *given: go.wait(30) and commit(*given))
    answers = [answer(scheduler, tokens(100, seed), 2) for seed in range(2)]
    assert [each.ends for each in answers] == [[None]] * 2 and not entries(tmp_path)
    go.set()
    scheduler.engine.pool.archive.wait()
    assert len(entries(tmp_path)) == 2


def test_a_copy_keeps_the_folder_and_nothing_that_is_saved_names_it(source, tmp_path):
    config = tt.TiersConfig("int8", prompt_cache=tmp_path / "my-prompts")
    model = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=config)
    assert (reused(model), reused(copy.deepcopy(model))) == (0, 99)
    model.save_pretrained(tmp_path / "saved")
    texts = (tmp_path / "saved/config.json").read_bytes(), config.to_json_string().encode()
    assert b"my-prompts" not in b"".join([*texts, pickle.dumps(model), pickle.dumps(config)])
    assert tt.TiersConfig.from_dict({"prompt_cache": "elsewhere"}).prompt_cache.folder is None


def test_a_model_with_a_prompt_cache_is_freed_at_once(start):
    reused(model := start())
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(block(model).mlp.up_proj.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_bad_settings_are_refused_before_the_model_is_looked_for(tmp_path, monkeypatch, capsys):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o770)
    (file := tmp_path / "file").touch()
    model = str(tmp_path / "no-model")
    for value, size, words in [
        (3, None, "names no folder"),
        ("", None, "names no folder"),
        (True, "1GiB", "caps a folder"),
        (tmp_path, "big", "not a size"),
        (tmp_path, 0, "too small"),
        (shared, None, "chmod 700"),
        (file / "below", None, "not a folder"),
    ]:
        for call in tt.from_pretrained, tt.plan, lambda _, **given: tt.TiersConfig(**given):
            with pytest.raises(tt.TiersError, match=words):
                call(model, prompt_cache=value, prompt_cache_size=size)
    assert main(["run", model, "-p", "Hi", "--prompt-cache-size", "1GiB"]) == 1
    assert "--prompt-cache-size caps a folder" in capsys.readouterr().err
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(tt.StorageError, match="another user's"):
        tt.from_pretrained(model, prompt_cache=tmp_path)


@pytest.mark.slow
def test_the_command_leaves_its_prompt_for_the_next_process(source, tmp_path):
    command = [sys.executable, "-m", "torch_tiers", "run", source, "--format", "int8", "--json"]
    command += ["-p", "a long prompt " * 20, "--max-new-tokens", "4", "--prompt-cache", tmp_path]
    first, second = (json.loads(subprocess.check_output(command)) for _ in range(2))
    assert first["cached_tokens"] == 0 and second["cached_tokens"] >= 250
    assert first["text"] == second["text"]


KILLED = """
import os, sys, torch, torch_tiers as tt
from torch_tiers.storage import StoredWriter
model = tt.from_pretrained(sys.argv[1], format="int8", prompt_cache=sys.argv[2])
StoredWriter.commit = lambda *_: os.kill(os.getpid(), 9)
model.generate(torch.arange(100)[None], max_new_tokens=1)
"""


@pytest.mark.slow
def test_a_kill_during_a_write_loses_no_other_entry_and_is_swept_up(source, start, tmp_path):
    reused(start())
    command = [sys.executable, "-c", KILLED, source, folder := tmp_path / "prompts"]
    assert subprocess.run(command, check=False).returncode == -9 and [*folder.glob("*.partial")]
    model = start()
    assert (reused(model), reused(model, [*range(100)])) == (99, 0)
    assert sorted(folder.iterdir()) == sorted(entries(tmp_path))


LOOP = {"num_hidden_layers": 4, "layer_types": None, "n_layers_per_attn_res_block": 2}
LOOP |= {"loop_layer_index_start": 2, "loop_layer_index_end": 4, "loop_num_passes": 2}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("inkling2_loop_text", LOOP),
        *(
            pytest.param(name, {}, marks=pytest.mark.slow)
            for name in ("deepseek_v4", "glm_moe_dsa", "glm5_next wrapper")
        ),
    ],
)
def test_a_prefix_holds_looped_layers_and_indexers(name, settings, tmp_path, caplog):
    build(name, **settings).save_pretrained(folder := tmp_path / "model")
    options = {"format": None, "prompt_cache": tmp_path / "prompts", "context": 256}
    model = tt.from_pretrained(folder, **options)
    assert reused(model) == 0
    assert reused(model, PROMPT + tokens(20, 1)) > 90
    assert reused(tt.from_pretrained(folder, **options), PROMPT + tokens(20, 2)) > 90
    assert "starts again" not in caplog.text
