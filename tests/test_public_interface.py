"""What the manual shows is public, and samples/interface.txt records it.

A line leaves that file only with an upgrade step in CHANGELOG.md. Run this file to write it anew.
"""

import argparse
import dataclasses
import inspect
import pkgutil
import re
from pathlib import Path

from twins import run_python

import torch_tiers as tt
from torch_tiers.cli import make_parser

ROOT = Path(__file__).parents[1]
RECORD = ROOT / "tests" / "samples" / "interface.txt"
RESULTS = ("Hardware", "Plan", "Quality", "Report")
INTEGRATIONS = (
    "distributed.adapt",
    "distributed.fully_shard",
    "huggingface.loss.use_chunked_loss",
    "huggingface.loss.remove_chunked_loss",
    "huggingface.trainer.Trainer",
)


def parameters(name, function):
    """A line for each, with its position where it may be given by position."""
    yield f"{name}()"
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = index if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else parameter.kind.name
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        if parameter.name != "self":
            yield f"{name}({place}: {parameter.name}{default})"


def members(name, cls):
    bases = [base.__name__ for base in cls.__bases__ if base.__name__ in tt.__all__]
    yield f"class {name}({', '.join(bases)})"
    is_result = name in (*RESULTS, "QuantizedTensor", "StreamedTensor")
    own = [base for base in cls.__mro__ if base.__module__.startswith("torch_tiers")]
    if not is_result and any("__init__" in vars(base) for base in own):
        yield from parameters(name, cls)
    if dataclasses.is_dataclass(cls):
        yield from (f"{name}.{f.name}" for f in dataclasses.fields(cls) if f.name[0] != "_")
    for member in sorted({key for base in own for key in vars(base) if key[0] != "_"}):
        value = getattr(cls, member)
        is_method = inspect.isfunction(value) or inspect.ismethod(value)
        yield from parameters(f"{name}.{member}", value) if is_method else [f"{name}.{member}"]


def interface():
    for name in [*tt.__all__, "TiersConfig", *(f"integrations.{path}" for path in INTEGRATIONS)]:
        value = pkgutil.resolve_name(f"torch_tiers.{name}")
        yield from (members if inspect.isclass(value) else parameters)(name, value)
    (commands,) = (a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            yield from (
                f"torch-tiers {command} {x}" for x in action.option_strings or [action.dest]
            )


def shown():
    """The lines of the interface each of whose names stands in the manual's code."""
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    text = "".join(page.read_text() for page in pages if page.name != "architecture.md")
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.S))
    words = {*re.findall(r"-{0,2}\w[\w-]*", code), *RESULTS, "class", "model", "folder"}

    def names(line):
        path, _, parameter = line.partition("(")
        return [*re.split("[ .]", path), *re.findall(r"^\w+: (\w+)", parameter)]

    return list(dict.fromkeys(line for line in interface() if words.issuperset(names(line))))


def test_the_names_arguments_and_flags_that_the_manual_shows_are_those_on_record():
    assert set(shown()) == set(RECORD.read_text().splitlines())


def test_the_manual_shows_every_export_flag_keyword_and_field_of_a_result():
    results, exports = "|".join(RESULTS), "|".join(tt.__all__)
    needed = re.compile(
        rf"(class )?({exports})\(\w*\)|torch-tiers .* --.*|\w+\(KEYWORD_ONLY.*|({results})\.\w+"
    )
    assert not set(filter(needed.fullmatch, interface())) - set(shown())


def test_the_upper_layers_wait_for_their_first_use_and_import_no_optional_library():
    code = """
        import torch_tiers
        print("torch_tiers.api" in sys.modules, "offload" in dir(torch_tiers))
        from torch_tiers import *
        print(offload.__module__, {"transformers", "peft", "bitsandbytes"} & set(sys.modules))
    """
    assert run_python(code).split() == ["False", "True", "torch_tiers.api", "set()"]


if __name__ == "__main__":
    RECORD.write_text("\n".join(shown()) + "\n")
