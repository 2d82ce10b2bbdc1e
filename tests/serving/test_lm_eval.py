"""lm-eval through the server, beside lm-eval on transformers."""

import json

import pytest
from servers import server_process

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = [
    ("The capital of France is", ["Paris", "Rome", "a small town"], 0),
    ("Bees make", ["steel", "honey", "money"], 1),
    ("Two and two are", ["nine", "three", "four"], 2),
    ("Où est la gare? It is", ["près d'ici", "blue", "Tuesday"], 0),
    ("Water freezes at zero degrees", ["north", "Celsius", "of freedom"], 1),
    ("The opposite of hot is", ["warm", "red", "cold"], 2),
]


@pytest.mark.slow
def test_local_completions_gives_the_scores_of_hflm(tmp_path):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI
    from lm_eval.tasks import TaskManager

    rows = [dict(zip(("text", "choices", "label"), fact, strict=True)) for fact in FACTS]
    (tmp_path / "facts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {"data_files": {"test": str(tmp_path / "facts.jsonl")}, "cache_dir": str(tmp_path)}
    task = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    task["doc_to_text"] = "text"
    choosing = {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": "choices"}
    choosing |= {"doc_to_target": "label", "metric_list": [{"metric": "acc"}]}
    writing = {"task": "write", "output_type": "generate_until"}
    writing["generation_kwargs"] = {"until": ["."], "max_gen_toks": 6, "do_sample": False}
    writing |= {"doc_to_target": "{{choices[label]}}", "metric_list": [{"metric": "exact_match"}]}

    def results(model):
        tasks, manager = [task | choosing, task | writing], TaskManager(include_defaults=False)
        found = lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0)
        chosen = [pair for each in found["samples"]["choose"] for pair in each["filtered_resps"]]
        written = [each["filtered_resps"] for each in found["samples"]["write"]]
        return found["results"]["choose"]["acc,none"], written, *zip(*chosen, strict=True)

    flags = ["--format", "none", "--dtype", "float32", "--context", 2048]
    with server_process(MODEL, *flags) as (client, _, _):
        url = f"{client.base_url}completions"
        ours = results(LocalCompletionsAPI(base_url=url, model=MODEL, batch_size=4))
    accuracy, written, logprobs, are_greedy = results(HFLM(MODEL, dtype="float32", device="cpu"))
    print(
        "Accuracy:",
        ours[0],
        accuracy,
        max(abs(a - b) for a, b in zip(ours[2], logprobs, strict=True)),
    )
    assert ours == (accuracy, written, pytest.approx(logprobs, abs=1e-3), are_greedy)
