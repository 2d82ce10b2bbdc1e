"""Pictures in a prompt: from the bytes of their files to a sequence's cache."""

from __future__ import annotations

import contextlib
import copy
import io
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from torch_tiers._base import transformers_private
from torch_tiers._base.units import MiB, format_size
from torch_tiers.chat.refusals import ChatError
from torch_tiers.engine import sequence
from torch_tiers.engine.engine import Engine
from torch_tiers.engine.room import Room
from torch_tiers.errors import StorageError, TiersError

MOST_PICTURES, MOST_BYTES, MOST_PIXELS = 8, 8 * MiB, 4096 * 4096
# Pillow's copy of a pixel. A processor makes a few more like it.
_PIXEL_BYTES = 4
# A processor scales a picture's short side up, and its long side with it.
_MOST_ASPECT = 50
# Pillow reads others too, and starts other programs for some.
_KINDS = "PNG", "JPEG", "WEBP", "GIF"
# Of a token's logits, as for `generate`.
_TOLERANCE = 1e-2
_OF_THE_LOOP = "logits_processor", "stopping_criteria", "synced_gpus", "streamer"


class Pictures:
    """A prompt that waits keeps only the files, since their tensors are many times larger."""

    def __init__(self, processor: Any) -> None:
        self._processor, self._is_proved = processor, False
        own = processor.chat_template
        self.template: str | None = own.get("default") if isinstance(own, dict) else own

    def prompt(
        self, text: str, files: Sequence[bytes]
    ) -> tuple[list[int], Callable[[Engine, sequence.Sequence], None]]:
        """The tokens of a rendered chat, and what fills a cache with all but the last of them."""
        if len(files) > MOST_PICTURES:
            raise ChatError(f"There are {len(files)} pictures, and {MOST_PICTURES} are the most.")
        inputs = self._inputs(text, files)
        nbytes = sum(each.nbytes for each in inputs.values() if isinstance(each, torch.Tensor))

        def prefill(engine: Engine, own: sequence.Sequence) -> None:
            try:
                Room(engine.model).make_room(nbytes + work_bytes(files))
                self._prefill(text, files, engine, own)
            except Exception as error:
                # It ends alone, and has no rows left for a pass with others.
                own.error, own.is_torn, own.computed = error, True, len(own.tokens)

        return inputs["input_ids"][0].tolist(), prefill

    def _inputs(self, text: str, files: Sequence[bytes]) -> dict[str, Any]:
        is_crowded = sum(map(_pixels, files)) > MOST_PIXELS
        share = MOST_PIXELS // len(files) if is_crowded else MOST_PIXELS
        pictures = [opened(data, share) for data in files]
        options = {"add_special_tokens": False, "return_tensors": "pt"}
        try:
            return dict(self._processor(text=[text], images=[pictures], **options))
        except ValueError as error:
            raise ChatError(f"The model's processor does not take this picture: {error}") from error

    def _prefill(
        self, text: str, files: Sequence[bytes], engine: Engine, own: sequence.Sequence
    ) -> None:
        model, inputs = engine.model, self._inputs(text, files)
        ids = inputs["input_ids"].to(model.device)
        for name, value in inputs.items():
            if isinstance(value, torch.Tensor):
                is_per_token = value.shape[:2] == ids.shape
                dtype = model.dtype if value.is_floating_point() else value.dtype
                inputs[name] = (value[:, :-1] if is_per_token else value).to(model.device, dtype)

        # `generate` works out what else the model needs, such as positions in three dimensions.
        def first_step(_: Any, start: torch.Tensor, generation_config: Any, **given: Any) -> None:
            step = {k: v for k, v in given.items() if k not in _OF_THE_LOOP}
            transformers_private.forward_step(model, start, generation_config, step, True)
            own.computed, positions = start.shape[1], step.get("position_ids")
            if positions is not None:
                own.position_offset = int(positions.flatten()[-1]) - own.computed
            if not self._is_proved:
                _prove(model, ids, generation_config, step, own.computed + own.position_offset)
                self._is_proved = True

        cache = {transformers_private.cache_argument(): own.cache}
        settings = {"max_new_tokens": 1, "max_length": None, "num_beams": 1, "stop_strings": None}
        type(model).generate(model, **inputs, **cache, **settings, custom_generate=first_step)
        Room(model).adopt(own.cache)


def _prove(model: Any, ids: torch.Tensor, config: Any, step: dict[str, Any], position: int) -> None:
    """The engine goes on from the cache alone, so the next token must need no other input."""
    name = transformers_private.cache_argument()
    fully = step | {name: copy.deepcopy(step[name])}
    expected = transformers_private.forward_step(model, ids, config, fully, False)
    del fully
    alone = {"position_ids": ids.new_tensor([[position]]), name: copy.deepcopy(step[name])}
    found = model(input_ids=ids[:, -1:], **alone).logits[:, -1].to("cpu", torch.float32)
    if not (found - expected).norm() <= _TOLERANCE * expected.norm():
        raise TiersError(
            f"Each token of a {type(model).__name__} looks at the pictures again, which a chat "
            "does not support. Call its generate from Python."
        )


def read_picture(path: str) -> bytes:
    """The bytes of a file, which is known to hold a picture within the limits."""
    try:
        with Path(path).open("rb") as file:
            opened(data := file.read(MOST_BYTES + 1))
    except OSError as error:
        raise StorageError(f"{path} cannot be read: {error.strerror}.") from error
    except ChatError as error:
        raise ChatError(f"{path}: {error}") from error
    return data


def work_bytes(files: Sequence[bytes]) -> int:
    """What they take once decoded, which the size of a file does not tell."""
    return _PIXEL_BYTES * min(sum(map(_pixels, files[:MOST_PICTURES])), MOST_PIXELS)


def opened(data: bytes, most_pixels: int = MOST_PIXELS) -> Any:
    """The picture of a file, in RGB, upright, and scaled down to `most_pixels`."""
    from PIL import Image, ImageOps

    with _undecoded(data) as picture:
        ImageOps.exif_transpose(picture, in_place=True)
        if picture.has_transparency_data:  # Otherwise dark text on nothing is all black.
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        picture = picture if picture.mode == "RGB" else picture.convert("RGB")
        if (scale := math.sqrt(most_pixels / math.prod(picture.size))) < 1:
            picture = picture.resize([int(side * scale) for side in picture.size])
        return picture


def _pixels(data: bytes) -> int:
    with _undecoded(data) as picture:
        return math.prod(picture.size)


@contextlib.contextmanager
def _undecoded(data: bytes) -> Iterator[Any]:
    """A picture within the limits. Damage that shows within the block is refused too."""
    from PIL import Image

    if len(data) > MOST_BYTES:
        raise ChatError(f"A picture takes more than {format_size(MOST_BYTES)}. Scale it down.")
    try:
        picture = Image.open(io.BytesIO(data), formats=_KINDS)
        width, height = picture.size
        if width * height > MOST_PIXELS or max(width, height) > _MOST_ASPECT * min(width, height):
            raise ChatError(
                f"A picture has {width} by {height} pixels. It may have {MOST_PIXELS:,} in all, "
                f"and be {_MOST_ASPECT} times as long as wide. Scale it down, or crop it."
            )
        yield picture
    except Image.DecompressionBombError as error:
        raise ChatError(
            f"A picture has more than {MOST_PIXELS:,} pixels. Scale it down."
        ) from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        kinds = f"{', '.join(_KINDS[:-1])} or {_KINDS[-1]}"
        raise ChatError(f"A picture is damaged, or is no {kinds} file.") from error
