"""Decode speed against memory, ours at several budgets beside the peers, as an SVG chart.

    OMP_PROC_BIND=true python benchmarks/budget_chart.py CHART.svg [--peers llama.cpp accelerate]

A point's memory is what its process added at its peak, loading included, after its imports.
The points take turns, so all are in memory at once.
"""

import argparse
import math
import tempfile
from pathlib import Path

import inference
import llama
from harness import PROMPT_TOKENS, added_mib, decode, serve_side, take_turns, token_ids

import torch_tiers as tt
from torch_tiers import hardware
from torch_tiers._base.paths import cache_folder

BUDGETS_MIB = 256, 512, 768, 1024, 1280
PEERS = {
    "llama.cpp": "llama.cpp Q4_0",
    "accelerate": "accelerate offload",
    "nf4": "bitsandbytes NF4",
}
WIDTH, HEIGHT, LEFT, TOP, RIGHT, BOTTOM = 720, 400, 60, 40, 690, 350


def start_measuring():
    tt.plan(llama.LARGE, format="q4")  # This imports the model's code.
    return hardware.restart_peak()


def rounds(model, start_bytes, new_tokens):
    while True:
        speed = decode(model, token_ids(PROMPT_TOKENS), new_tokens)
        yield {"mib": added_mib(start_bytes), "speed": speed}


def ours(ram_mib):
    start_bytes = start_measuring()
    model = llama.load(llama.LARGE, format="q4", ram=f"{ram_mib}MiB", context=64)
    yield from rounds(model, start_bytes, 16)


def llama_cpp(path, flash):
    start_bytes = start_measuring()
    model = llama.open_peer(path, 64, flash)
    model.eval(token_ids(PROMPT_TOKENS)[0].tolist())
    while True:
        speed = llama.peer_speed(model, PROMPT_TOKENS)
        yield {"mib": added_mib(start_bytes), "speed": speed}


def nf4(dtype):
    start_bytes = start_measuring()
    yield from rounds(inference.nf4_model(llama.LARGE, dtype), start_bytes, 16)


def accelerate(dtype):
    start_bytes = start_measuring()
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        model = inference.accelerate_model(llama.LARGE, dtype, folder)
        yield from rounds(model, start_bytes, 4)


def sides_of(peer):
    """Of several, the fastest counts."""
    if peer != "llama.cpp":
        function = {"accelerate": accelerate, "nf4": nf4}[peer]
        return [(function, {"dtype": dtype}) for dtype in inference.peer_dtypes()]
    path = llama.peer_file(llama.LARGE, "q4")
    return [(llama_cpp, {"path": path, "flash": on}) for on in llama.ATTENTIONS.values()]


def chart(own, peers, title):
    points = [*own, *peers.values()]
    least, most = 128, 2 ** math.ceil(math.log2(max(mib for mib, _ in points)))
    top_speed = 10 * math.ceil(max(speed for _, speed in points) / 9.5)

    def at(mib, speed):
        x = LEFT + (RIGHT - LEFT) * math.log(max(mib, least) / least) / math.log(most / least)
        return round(x), round(BOTTOM - (BOTTOM - TOP) * speed / top_speed)

    def text(x, y, words, anchor="middle", colour="#222"):
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    def dot(point, words, colour, rise=9):
        x, y = at(*point)
        circle = f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>'
        return circle + text(x, y - rise, words, "end", colour)

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>', text(WIDTH // 2, 22, title)]
    for speed in range(0, top_speed + 1, 10):
        y = at(least, speed)[1]
        parts += (
            f'<path d="M{LEFT} {y}H{RIGHT}" stroke="#ddd"/>',
            text(LEFT - 8, y + 4, speed, "end"),
        )
    for power in range(least.bit_length() - 1, most.bit_length()):
        parts.append(text(at(2**power, 0)[0], BOTTOM + 18, f"{2**power:,}"))
    parts.append(text(WIDTH // 2, HEIGHT - 10, "Peak memory added, MiB"))
    line = " ".join("{},{}".format(*at(*point)) for point in own)
    parts.append(f'<polyline points="{line}" fill="none" stroke="#0b62c4" stroke-width="2"/>')
    parts += [dot(point, f"{point[1]:.1f}", "#0b62c4") for point in own[:-1]]
    parts.append(dot(own[-1], f"torch_tiers q4: {own[-1][1]:.1f}", "#0b62c4"))
    parts += [dot(p, f"{name}: {p[1]:.1f}", "#b3470c", rise=-16) for name, p in peers.items()]
    size = f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    arguments = parser.parse_args()
    sides = [(ours, {"ram_mib": ram_mib}) for ram_mib in BUDGETS_MIB]
    others = [(PEERS[name], side) for name in arguments.peers for side in sides_of(name)]
    figures = take_turns(sides + [side for _, side in others], 5)
    points = [(each["mib"], each["speed"]) for each in figures]
    own = points[: len(sides)]
    named = zip((name for name, _ in others), points[len(sides) :], strict=True)
    peers = dict(sorted(named, key=lambda pair: pair[1][1]))
    for name, (mib, speed) in [*zip(BUDGETS_MIB, own, strict=True), *peers.items()]:
        print(f"{name}: {speed:.1f} tokens/s in {mib:.0f} MiB")
    machine = tt.detect()
    title = f"SmolLM2-1.7B, decoded tokens a second ({machine.cpu_name}, {machine.cores} cores)"
    arguments.file.write_text(chart(own, peers, title))


if __name__ == "__main__":
    serve_side(globals())
    main()
