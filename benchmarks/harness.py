"""What the benchmarks share: a process for each side, timing of decoding, and the table."""

import inspect
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from types import SimpleNamespace

import torch
from rich.console import Console
from rich.table import Table

import torch_tiers as tt
from torch_tiers import hardware

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT_TOKENS, PREFILL_TOKENS = 16, 256
_ANSWER = "answer: "
# A side is told them, since its parent is bound too.
if "OMP_PROC_BIND" in os.environ:
    os.environ.setdefault("BENCHMARK_CORES", json.dumps([*os.sched_getaffinity(os.getppid())]))
_OUTER_CORES = json.loads(os.environ.get("BENCHMARK_CORES", "[]"))


class Median(float):
    """The median of some rounds, which it keeps for their spread."""

    def __new__(cls, rounds):
        rounds = list(rounds)
        self = super().__new__(cls, statistics.median(rounds))
        self.rounds = rounds
        return self

    def __getnewargs__(self):
        return (self.rounds,)


@dataclass
class Row:
    """`ours / theirs` is to be at least `least`, or at most `most`."""

    name: str
    ours: float
    against: str
    theirs: float
    least: float | None = None
    most: float | None = None

    def verdict(self):
        ratio = self.ours / self.theirs
        bounds = [f"{word} {b:g}" for word, b in (("≥", self.least), ("≤", self.most)) if b]
        is_met = (self.least or 0) <= ratio <= (self.most or ratio)
        met = ("yes" if is_met else "NO") * bool(bounds)
        return f"{ratio:.2f}", self.spread(), ", ".join(bounds), met

    def spread(self):
        """The least and the most ratio of a round, if the sides took turns."""
        if not (isinstance(self.ours, Median) and isinstance(self.theirs, Median)):
            return ""
        ratios = [a / b for a, b in zip(self.ours.rounds, self.theirs.rounds, strict=True)]
        return f"{min(ratios):.2f} to {max(ratios):.2f}"


class Side:
    """A function of the running script, in a new process that stays until it is closed.

    If the function is a generator, each call of the side gives its next value. `python` may be
    that of another environment.
    """

    def __init__(self, function, *, python=sys.executable, is_quiet=False, **options):
        if not is_quiet:
            print(f"{function.__name__} {options}"[:160], file=sys.stderr)
        command = [python, sys.argv[0], "--side", function.__name__, json.dumps(options)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, preexec_fn=unbind
        )

    def __call__(self):
        os.write(self._process.stdin.fileno(), b"\n")
        for line in self._process.stdout:
            if line.startswith(_ANSWER.encode()):
                return json.loads(line[len(_ANSWER) :])
        raise subprocess.CalledProcessError(self._process.wait(), self._process.args)

    def close(self):
        if not self._process.stdin.closed:
            self._process.communicate()


def unbind():
    """OpenMP has bound this thread to one core, and a child would inherit no other."""
    if _OUTER_CORES:
        os.sched_setaffinity(0, _OUTER_CORES)


def run_side(function, **options):
    """Calls a function of the running script in a new process, and returns its result."""
    with closing(Side(function, **options)) as side:
        return side()


def take_turns(sides, rounds, combine=Median):
    """Each side's figures over its rounds, after one that loads it and warms it up.

    They alternate since a shared host's speed drifts.
    """
    with ExitStack() as stack:
        running = []
        for function, options in sides:
            running.append(stack.enter_context(closing(Side(function, **options))))
            running[-1]()
        results = [[side() for side in running] for _ in range(rounds)]
    return [
        {key: combine([figures[key] for figures in own]) for key in own[0]}
        for own in zip(*results, strict=True)
    ]


def serve_side(functions):
    """In a process that a `Side` started, runs the function and exits."""
    if sys.argv[1:2] == ["--side"]:
        tt.detect().tune()
        with torch.inference_mode():
            result = functions[sys.argv[2]](**json.loads(sys.argv[3]))
            while sys.stdin.readline():
                answer = next(result) if inspect.isgenerator(result) else result
                print(f"\n{_ANSWER}{json.dumps(answer)}", flush=True)
        sys.exit()


def token_ids(count, batch=1):
    return torch.randint(100, 40_000, (batch, count), generator=torch.Generator().manual_seed(0))


class Clock:
    """A streamer for `generate`, which hands it the prompt and then each step's tokens."""

    def __init__(self):
        self.marks = []

    def put(self, tokens):
        self.marks.append((time.perf_counter(), tokens.numel()))

    def end(self):
        self.tokens = sum(count for _, count in self.marks[2:])
        self.seconds = self.marks[-1][0] - self.marks[1][0]


class Watch(Clock):
    """Also counts the bytes that are read from the first token on."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def put(self, tokens):
        if len(self.marks) == 1:
            self.before = tt.report(self.model).bytes_read
        super().put(tokens)


def generate(model, ids, new_tokens, **options):
    clock, mask = Clock(), torch.ones_like(ids)
    options = {"do_sample": False, "max_new_tokens": new_tokens, "streamer": clock} | options
    with torch.inference_mode():
        model.generate(ids, attention_mask=mask, **options)
    return clock


def undrafted(model):
    """As with `speculate=False`. Rounds repeat one text, which drafts would soon know by heart."""
    for module in model.modules():
        if "generate" in vars(module):
            vars(module)["_tiers_drafting"] = SimpleNamespace(is_on=False, draft=None)
    return model


def decode(model, ids, new_tokens=32, **options):
    """Tokens a second without drafts, from a real `generate` call's first token to its last."""
    clock = generate(undrafted(model), ids, new_tokens + 1, eos_token_id=None, **options)
    return clock.tokens / clock.seconds


def prefill(model, tokens=PREFILL_TOKENS):
    start = time.perf_counter()
    model(token_ids(tokens))
    return tokens / (time.perf_counter() - start)


def llama_bench(program, path, tokens, *, is_prompt=False):
    """A side that runs ik_llama.cpp's `llama-bench` on a GGUF file, with its fastest settings."""
    options = ["-m", path, "-rtr", "1", "-thp", "1", "-t", str(torch.get_num_threads())]
    prompt, new = (tokens, 0) if is_prompt else (0, tokens)
    command = [program, *options, "-p", str(prompt), "-n", str(new), "-r", "2", "-o", "json"]
    while True:
        done = subprocess.run(
            command, capture_output=True, text=True, check=True, preexec_fn=unbind
        )
        (result,) = json.loads(done.stdout[done.stdout.index("[") :])
        yield {"speed": result["samples_ts"][-1]}  # The first warms it up.


def median(work, rounds=3):
    """After one round that warms up."""
    work()
    return statistics.median(work() for _ in range(rounds))


def added_mib(start_bytes):
    return (hardware.peak_resident_bytes() - start_bytes) / 2**20


def show(rows, as_json):
    machine = tt.detect()
    title = f"{machine.cpu_name}, {machine.cores} cores, {machine.kernel}"
    if as_json:
        listed = [asdict(row) | {"spread": row.spread()} for row in rows]
        print(json.dumps({"machine": title, "rows": listed}))
        return
    table = Table("", "Ours", "Against", "", "Ratio", "By round", "Target", "Met", title=title)
    for row in rows:
        table.add_row(row.name, f"{row.ours:.4g}", row.against, f"{row.theirs:.4g}", *row.verdict())
    Console(width=140).print(table)
