"""The GPU runner in two minutes: its speed at 2,000 tokens of context, and its tests meanwhile.

    python benchmarks/gpu_runner.py [resident] [offloaded] [mixture] [drafts] [--tests]

The models have random weights in q4, and take 10 GB of the temporary folder.

resident   The shape of Llama 3 8B all on the GPU, and then each kernel's share of a token.
offloaded  The same with half of its weights in RAM.
mixture    A quarter of the blocks of Qwen3-30B-A3B's shape, with half of its weights in RAM.
drafts     The resident model with and without drafts, which must give the same tokens.
"""

import argparse
import functools
import itertools
import logging
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

START = time.monotonic()
PARTS = "resident", "offloaded", "mixture", "drafts"
TESTS = Path(__file__).resolve().parents[1] / "tests" / "tiers" / "gpu"
TEST_WORKERS = 11
# What an interrupted pytest gets for its summary, and the last measurements for theirs.
GRACE_SECONDS, LAST_SECONDS = 6, 40


def say(text):
    print(f"[{time.monotonic() - START:3.0f} s] {text}", flush=True)


def start_tests():
    files = sorted(TESTS.glob("test_gpu_runner*.py"))
    options = "-v", "-rfEs", "--tb=short", "-p", "no:cacheprovider", "-m", "cuda"
    command = sys.executable, "-m", "pytest", *options, "-n", str(TEST_WORKERS), *files
    env = os.environ | {"OMP_NUM_THREADS": "1", "SHOW_FAILURES_AT_ONCE": "1"}
    return subprocess.Popen(command, env=env)


def stop_at(seconds, tests):
    """Ends the process in time, whatever it waits for."""
    time.sleep(max(seconds - GRACE_SECONDS - (time.monotonic() - START), 0))
    if tests and tests.poll() is None:
        say("The tests have not finished, and are interrupted.")
        tests.send_signal(signal.SIGINT)
    time.sleep(GRACE_SECONDS)
    say("Out of time. The main thread is at:")
    traceback.print_stack(sys._current_frames()[threading.main_thread().ident])
    os._exit(1)


class Bench:
    def __init__(self, options, folder):
        import random_llama
        import transformers

        from torch_tiers.tiers import machine

        self.options, self.folder = options, Path(folder)
        (gpu, *_), width = machine.find_gpus(), options.width
        self.device = gpu.device
        say(f"{gpu.name}, {vars(options)}")
        self.mixture_config = transformers.Qwen3MoeConfig(
            vocab_size=options.vocabulary,
            hidden_size=width // 2,
            moe_intermediate_size=width * 3 // 16,
            num_hidden_layers=max(options.layers * 3 // 8, 1),
            num_attention_heads=width // 128,
            num_key_value_heads=max(width // 1024, 1),
            head_dim=128,
            num_experts=width // 32,
            num_experts_per_tok=8 if width > 512 else 2,
        )
        dense = random_llama.config_of(options.layers, width, options.vocabulary)
        random_llama.save_packed(dense, "q4", self.folder / "dense")
        say("The dense model is written.")

    def load(self, name, is_halved):
        import torch_tiers as tt

        folder, options = self.folder / name, {"context": self.options.context + 256}
        if is_halved:
            plan = tt.plan(folder, gpu="1024GiB", **options)
            options["gpu"] = plan.least_gpu_bytes + plan.weight_bytes // 2
        return tt.from_pretrained(folder, speculate=False, progress=False, **options)

    def decode(self, title, model, tokens):
        """Prints the speeds of one `generate`, which must run through Triton."""
        import harness
        import torch

        import torch_tiers as tt

        options, clock = self.options, harness.Clock()
        ids = torch.randint(options.vocabulary, (1, options.context)).to(self.device)
        settings = {"do_sample": False, "eos_token_id": None, "max_new_tokens": tokens + 1}
        model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **settings)
        report, times = tt.report(model), [mark[0] for mark in clock.marks]
        prefill, first, *steps = (b - a for a, b in itertools.pairwise(times))
        note, usual = report.notes["engine"], statistics.median(steps)
        say(
            f"{title}: {1 / usual:.1f} tokens/s by the median, {len(steps) / sum(steps):.1f} by the"
            f" mean of {len(steps)}; prefill {prefill:.3f} s, next token {first:.3f} s; "
            f"{report.gpu_bytes / 1e9:.2f} of {report.weight_bytes / 1e9:.2f} GB on the GPU; {note}"
        )
        if note["runner"] != "triton" or note["no_graphs"]:
            raise RuntimeError("The GPU runner, or its graphs, did not run.")

    @functools.cached_property
    def model(self):
        return self.load("dense", is_halved=False)

    def resident(self):
        self.decode("resident, compiling", self.model, 4)
        self.resident_again()

    def resident_again(self):
        self.decode("resident", self.model, self.options.tokens)

    def offloaded(self):
        model, tokens = self.load("dense", is_halved=True), max(self.options.tokens // 6, 3)
        self.decode("offloaded, warming up", model, 4)
        self.decode("offloaded", model, tokens)

    def mixture(self):
        import random_llama

        random_llama.save_packed(self.mixture_config, "q4", self.folder / "mixture")
        self.experts = self.load("mixture", is_halved=True)
        self.decode("mixture, compiling", self.experts, 4)
        self.mixture_again()

    def mixture_again(self):
        self.decode("mixture", self.experts, max(self.options.tokens // 3, 3))

    def drafts(self):
        """A random model soon repeats itself, so the gain says nothing of a real one."""
        import torch

        import torch_tiers as tt

        folder, options = self.folder / "dense", self.options
        models = self.model, tt.from_pretrained(folder, progress=False, context=options.context)
        ids = torch.randint(options.vocabulary, (1, 8)).repeat(1, 9).to(self.device)
        settings = {"do_sample": False, "eos_token_id": None, "max_new_tokens": options.tokens}
        answers = []
        for title, which in ("without drafts", 0), ("drafts, compiling", 1), ("drafts", 1):
            start = time.perf_counter()
            answers.append(models[which].generate(ids, **settings))
            speed = options.tokens / (time.perf_counter() - start)
            say(f"{title}: {speed:.1f} tokens/s in all; {tt.report(models[which]).notes['engine']}")
        if not all(map(answers[0].equal, answers)):
            raise RuntimeError("Drafts have changed the tokens.")

    def kernels(self):
        """Where the GPU's time goes in a `generate`, its prompt included."""
        import torch

        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.decode("resident, profiled", self.model, 32)
        for each in sorted(profile.key_averages(), key=lambda each: -each.device_time_total)[:12]:
            mean = each.device_time_total / each.count
            print(f"  {each.key[:60]:60} {each.count:6} times {mean:8.1f} us", flush=True)


def attempt(work):
    try:
        work()
    except Exception:
        say(f"{work.__name__} FAILED:\n{traceback.format_exc()}")
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--tests", action="store_true", help="runs the runner's cuda tests too")
    parser.add_argument("--seconds", type=int, default=125, help="after which it stops")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--vocabulary", type=int, default=128_256)
    parser.add_argument("--context", type=int, default=2000)
    parser.add_argument("--tokens", type=int, default=192)
    options = parser.parse_args()
    options.parts = options.parts or PARTS
    if not set(options.parts) <= set(PARTS):
        parser.error(f"The parts are {', '.join(PARTS)}.")
    tests = start_tests() if options.tests else None  # So they import beside this process.
    threading.Thread(target=stop_at, args=(options.seconds, tests), daemon=True).start()
    logging.basicConfig(stream=sys.stdout)
    logging.getLogger("torch_tiers.engine.runners.gpu.trial").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options, folder)
        first = (part for part in options.parts if part != "drafts")
        passed = {part: attempt(getattr(bench, part)) for part in first}
        if tests is not None:
            with suppress(subprocess.TimeoutExpired):
                tests.wait(max(options.seconds - LAST_SECONDS - (time.monotonic() - START), 0))
            say("The tests still run." if tests.poll() is None else "The machine is now idle.")
            for part in filter(passed.get, ("resident", "mixture")):
                passed[part] = attempt(getattr(bench, f"{part}_again"))
        if passed.get("resident") and bench.device.type == "cuda":
            attempt(bench.kernels)
        if "drafts" in options.parts:
            passed["drafts"] = attempt(bench.drafts)
    sys.exit(bool(tests and tests.wait()) or not all(passed.values()))


if __name__ == "__main__":
    main()
