"""Decode speed against memory, by kind of task, beside ik_llama.cpp, as an SVG chart.

    OMP_PROC_BIND=true python benchmarks/budget_chart.py CHART.svg --llama-bench PATH

PATH is ik_llama.cpp's `llama-bench`, built natively. It has all of the same weights in RAM, from a
GGUF file that we export once. A point's memory is what its process added at its peak, loading
included, after its imports. A model's points take turns, and no second model drafts.
"""

import argparse
import math
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from harness import llama_bench, serve_side, take_turns
from llama import LARGE
from speculation import TASKS, WARMING, answers

import torch_tiers as tt
from torch_tiers._base.paths import cache_folder

BUDGETS_MIB = {LARGE: (256, 512, 896, 1280), "HuggingFaceTB/SmolLM3-3B": (512, 1024, 1536, 2304)}
LINES = {
    "edit": ("An edit", "#1a8a4a"),
    "code": ("Code", "#8a3fc4"),
    "chat": ("A chat", "#0b62c4"),
    "plain": ("Without drafts", "#777"),
}
PEER_COLOUR = "#b3470c"
PANEL, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 420, 420, 50, 395, 60, 350
SPEEDS = 2, 5, 10, 20, 50, 100, 200


@dataclass
class Panel:
    name: str
    lines: dict  # By kind of task, points of MiB and tokens a second.
    peer_speed: float


def exported(name):
    path = cache_folder() / "gguf" / f"{Path(name).name}-exported-q4.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "torch_tiers", "convert", name, path, "--format", "q4"]
        subprocess.run(command, check=True)
    return str(path)


def measure(name, program, tokens):
    tasks, sides = [task for task in LINES if task in TASKS], []
    shared = {"name": name, "temperature": 0, "prompts": [WARMING, *(TASKS[t][0] for t in tasks)]}
    for mib in BUDGETS_MIB[name]:
        sides.append((answers, shared | {"ram": f"{mib}MiB", "tokens": tokens}))
        sides.append((answers, shared | {"ram": f"{mib}MiB", "tokens": 8, "speculate": False}))
    sides.append((llama_bench, {"program": program, "path": exported(name), "tokens": 24}))
    *ours, peer = take_turns(sides, len(tasks), list)
    lines = {line: [] for line in LINES}
    for drafted, plain in zip(ours[::2], ours[1::2], strict=True):
        mib = max(drafted["peak"])
        for task, count, seconds in zip(tasks, drafted["tokens"], drafted["seconds"], strict=True):
            lines[task].append((mib, count / seconds))
        lines["plain"].append((mib, sum(plain["tokens"]) / sum(plain["seconds"])))
    return Panel(Path(name).name, lines, statistics.median(peer["speed"]))


def text(x, y, words, anchor="middle", colour="#222"):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def drawn(panel):
    """The speeds are on a scale of logarithms, so that equal multiples look equal."""
    most_mib = 512 * math.ceil(max(mib for mib, _ in panel.lines["plain"]) / 512)

    def at(mib, speed):
        rise = math.log(speed / SPEEDS[0]) / math.log(SPEEDS[-1] / SPEEDS[0])
        return round(LEFT + (RIGHT - LEFT) * mib / most_mib), round(BOTTOM - (BOTTOM - TOP) * rise)

    yield text(PANEL // 2, TOP - 12, panel.name)
    for speed in SPEEDS:
        y = at(0, speed)[1]
        yield f'<path d="M{LEFT} {y}H{RIGHT}" stroke="#ddd"/>' + text(LEFT - 8, y + 4, speed, "end")
    for mib in range(0, most_mib + 1, 512):
        yield text(at(mib, SPEEDS[0])[0], BOTTOM + 18, f"{mib:,}")
    yield text(PANEL // 2, BOTTOM + 36, "Peak memory added, MiB")
    y = at(0, panel.peer_speed)[1]
    yield f'<path d="M{LEFT} {y}H{RIGHT}" stroke="{PEER_COLOUR}" stroke-dasharray="6 4"/>'
    for line, points in panel.lines.items():
        colour, places = LINES[line][1], [at(*point) for point in points]
        path = " ".join(f"{x},{y}" for x, y in places)
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>'
        yield from (f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in places)


def chart(panels, title):
    width = PANEL * len(panels)
    parts = [f'<rect width="{width}" height="{HEIGHT}" fill="white"/>', text(width // 2, 22, title)]
    for index, panel in enumerate(panels):
        parts += [f'<g transform="translate({index * PANEL})">', *drawn(panel), "</g>"]
    legend = [*LINES.values(), ("ik_llama.cpp, all weights in RAM", PEER_COLOUR)]
    for index, (words, colour) in enumerate(legend):
        parts.append(text(LEFT + 130 * index, HEIGHT - 10, f"— {words}", "start", colour))
    size = f'viewBox="0 0 {width} {HEIGHT}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--llama-bench", required=True, metavar="PATH")
    parser.add_argument("--tokens", type=int, default=48, help="at most, in each answer")
    arguments = parser.parse_args()
    panels = []
    for name in BUDGETS_MIB:
        panels.append(panel := measure(name, arguments.llama_bench, arguments.tokens))
        print(f"{panel.name}: ik_llama.cpp {panel.peer_speed:.1f} tokens/s")
        for line, points in panel.lines.items():
            print(line, ", ".join(f"{speed:.1f} in {mib:.0f} MiB" for mib, speed in points))
    machine = tt.detect()
    title = f"Decoded tokens a second in q4 ({machine.cpu_name}, {machine.cores} cores)"
    arguments.file.write_text(chart(panels, title), encoding="utf-8")


if __name__ == "__main__":
    serve_side(globals())
    main()
