"""Programs over random weights, and what plain torch makes of the same weights."""

import itertools
import struct

import torch
import torch.nn.functional as F

from torch_tiers import kernels
from torch_tiers.kernels import decoder, library
from torch_tiers.kernels.decoder import (
    ABSENT,
    Buffer,
    Code,
    Form,
    Function,
    MaskKind,
    Op,
    Rotation,
    Span,
)
from torch_tiers.kernels.layout import DTYPE_NUMBERS, GRIDS

BATCH, WIDTH = 2, 70
FUNCTIONS = {
    Function.SILU: F.silu,
    Function.GELU: F.gelu,
    Function.GELU_TANH: lambda x: F.gelu(x, approximate="tanh"),
    Function.RELU: F.relu,
    Function.RELU2: lambda x: F.relu(x) ** 2,
    Function.SIGMOID: F.sigmoid,
}


class Case:
    """Each step adds an op and computes its values in torch."""

    def __init__(self, tokens, dtype, formats):
        self.dtype, self.formats = dtype, itertools.cycle(formats)
        self.ops, self.weights, self.cols = [], [], [WIDTH, WIDTH, 1, 0, 0]
        self.x, self.out = self.random(2, BATCH, tokens, WIDTH).unbind()
        self.context, self.extra = decoder.Context(), decoder.Floats()
        self.tensors, self.states = [], []
        self.x_span, self.out_span = Span(Buffer.X, cols=WIDTH), Span(Buffer.OUT, cols=WIDTH)

    def random(self, *size):
        return torch.randn(size).to(self.dtype)

    def span(self, cols, buffer=Buffer.ROW):
        self.cols[buffer] += cols
        return Span(buffer, self.cols[buffer] - cols, 1, cols)

    def floats(self, values):
        rows = len(values) if values.ndim == 2 else 1
        self.weights.append((values, DTYPE_NUMBERS[values.dtype], rows, values.numel() // rows))
        return len(self.weights) - 1

    def norm(self, span, out, x, centers=False):
        weight, bias = self.random(2, span.cols) / 4
        numbers = {"weight": self.floats(weight), "second": self.floats(bias)}
        self.ops.append(Op(Code.NORM, out, span, kind=centers, limit=0.1, **numbers))
        x = x - x.mean(-1, keepdim=True) * centers
        return F.rms_norm(x, x.shape[-1:], weight.float() + 1, 0.1) + bias

    def matrix(self, rows, cols, format):
        """Adds a weight, and gives its values."""
        weight = torch.randn(rows, cols) / cols**0.5
        if format not in GRIDS:
            self.floats(weight := weight.to(format))
            return weight.float()
        data = kernels.quantize(weight, format).data
        self.weights.append((data, GRIDS[format].number, rows, cols))
        return kernels.Matrix(data, format, rows, cols).dequantize(torch.float32)

    def product(self, span, x, rows, rank=5):
        out, bias = self.span(rows), self.random(rows) / 4
        weight = self.matrix(rows, span.cols, next(self.formats))
        down, up = torch.randn(rank, span.cols) / span.cols**0.5, self.random(rows, rank) / rank
        hidden, matrix = self.span(rank, Buffer.WIDE), len(self.weights) - 1
        pair = {"weight": self.floats(down), "second": self.floats(up)}
        self.ops += [
            Op(Code.ROUND, x=span),
            Op(Code.PRODUCT, out, span, weight=matrix, second=self.floats(bias)),
            Op(Code.LOW_RANK, out, span, hidden, scale=0.5, **pair),
        ]
        return out, F.linear(x, weight.float(), bias.float()) + x @ down.T @ up.float().T / 2

    def finish(self, span, change):
        span, change = self.product(span, change, WIDTH)
        self.ops.append(Op(Code.ADD, self.out_span, self.x_span, span, scale=0.9))
        self.change = 0.9 * change

    def matrices(self):
        """The numbers of the weights that may come in chunks."""
        codes = Code.PRODUCT, Code.ABSORB, Code.EXPERTS
        products = [op.weight for op in self.ops if op.code in codes]
        return products + [op.weight + 1 for op in self.ops if op.code is Code.EXPERTS]

    def bind(self, tables=None):
        """The program and its passes. By its number, a weight may have chunks instead."""
        tables = tables or {}
        weights = [
            (0 if number in tables else data.data_ptr(), data.nbytes, *rest)
            for number, (data, *rest) in enumerate(self.weights)
        ]
        ops, chunks = [*map(bytes, self.ops)], [tables.get(n, 0) for n in range(len(weights))]
        self.program = decoder.NativeProgram(library.load(), ops, weights, self.cols, chunks)
        nbytes = self.program.workspace_bytes(self.dtype, BATCH * self.x.shape[1])
        self.workspace = torch.full((max(nbytes, 1),), 255, dtype=torch.uint8)
        passes = self.program.over_rectangle(self.x, self.out, self.context, self.workspace)
        passes[0].extra = self.extra
        return self.program, passes

    def script(self):
        """What driver.cpp reads: the structs, with each address replaced by the size behind it."""
        _, passes = self.bind()
        tensors = [self.x, self.out, *self.tensors, *self.states]
        sizes = {tensor.data_ptr(): tensor.nbytes for tensor in tensors}
        structs = b"".join(map(bytes, (passes[0], *passes.parts[1:4])))
        fields = [sizes.get(field, field) for (field,) in struct.iter_unpack("q", structs)]
        fields = [len(self.ops), len(self.weights), *self.cols, *fields]
        fields += [field for data, *rest in self.weights for field in (data.nbytes,) * 2 + (*rest,)]
        tensors = [data for data, *_ in self.weights] + tensors
        contents = (t.contiguous().view(-1).view(torch.uint8).numpy().tobytes() for t in tensors)
        return b"".join([struct.pack(f"{len(fields)}q", *fields), *map(bytes, self.ops), *contents])

    def assert_result(self, out):
        """Up to four roundings to int8 lie on the way, each good to the 1% of one product."""
        assert (out.float() - self.x - self.change).norm() < 0.02 * self.change.norm()


class AttentionCase(Case):
    def __init__(self, sizes, lengths, number, dtype):
        (heads, kv_heads, size), (tokens, past) = sizes, lengths
        super().__init__(tokens, dtype, ["q4", "int8", "q4_min", "q6_k", torch.bfloat16])
        kind, rotation = MaskKind((number + number // 4) % 4), Rotation(number // 2 % 4)
        normed = self.span(WIDTH)
        x = self.norm(self.x_span, normed, self.x.float(), centers=number % 2)
        spans, values = zip(
            *(self.product(normed, x, count * size) for count in (heads, kv_heads, kv_heads)),
            strict=True,
        )
        query_span, key_span, value_span = (span.split(span.cols // size) for span in spans)
        query, key, value = (part.unflatten(-1, (-1, size)).transpose(1, 2) for part in values)
        key = self.norm(key_span, key_span, key)
        turned = size if number % 3 else 2 * -(-size // 4)
        is_once = rotation in (Rotation.HALVES_ONCE, Rotation.NEIGHBOURS_ONCE)
        angles = self.random(BATCH, tokens, turned // (1 + is_once))
        cos, sin = angles.cos(), angles.sin()
        for span in query_span, key_span:
            self.ops.append(
                Op(Code.ROTATE, span.part(0, turned), kind=rotation, count=cos.shape[2])
            )
        query, key = (_rotate(part, cos, sin, rotation, turned) for part in (query, key))

        length, sinks, cap = past + tokens, self.random(heads), 3.0 * (number % 3 == 1)
        keys, values = self.random(2, BATCH, kv_heads, length, size).unbind()
        bias = self.random(BATCH, heads, tokens, length)
        mask = {MaskKind.SEE_WHERE_TRUE: bias > 0, MaskKind.ADD_TO_SCORES: bias}.get(kind)
        self.context.angles = decoder.Angles.of(cos, sin)
        window = 40 * (number % 3 == 0)
        self.context.mask = (
            decoder.Mask(kind, window=window) if mask is None else decoder.Mask.of(mask)
        )
        self.context.cache = decoder.Cache(keys.data_ptr(), values.data_ptr(), length, past, length)
        self.tensors = [tensor for tensor in (cos, sin, mask, keys, values) if tensor is not None]
        numbers = {"count": kv_heads, "weight": self.floats(sinks), "scale": size**-0.5}
        self.ops.append(Op(Code.STORE, ABSENT, key_span, value_span))
        self.ops.append(Op(Code.ATTEND, query_span, query_span, limit=cap, **numbers))

        key, value = (
            torch.cat([old[:, :, :past], new], 2).repeat_interleave(heads // kv_heads, 1)
            for old, new in ((keys, key), (values, value))
        )
        scores = query @ key.mT * size**-0.5
        scores = (scores / cap).tanh() * cap if cap else scores
        if kind is MaskKind.SEE_EARLIER:
            mask = torch.ones(tokens, length, dtype=torch.bool).tril(past)
            mask = mask.triu(past - window + 1) if window else mask
        if mask is not None:
            scores = scores + mask if mask is bias else scores.masked_fill(~mask, -torch.inf)
        scores = torch.cat([scores, sinks[:, None, None].expand(BATCH, -1, tokens, 1)], -1)
        mixed = (scores.softmax(-1)[..., :-1] @ value).transpose(1, 2).flatten(2)

        function = list(FUNCTIONS)[number % len(FUNCTIONS)]
        gate_span, gate = self.product(normed, x, heads * size)
        self.ops.append(Op(Code.ACTIVATE, gate_span, gate_span, spans[0], kind=function))
        self.finish(gate_span, FUNCTIONS[function](gate) * mixed)


def _rotate(x, cos, sin, rotation, cols):
    head, cos, sin = x[..., :cols], cos[:, None], sin[:, None]
    if rotation is Rotation.HALVES_ONCE:
        cos, sin = cos.repeat(1, 1, 1, 2), sin.repeat(1, 1, 1, 2)
    if rotation is Rotation.NEIGHBOURS_ONCE:
        cos, sin = cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1)
    if rotation in (Rotation.HALVES, Rotation.HALVES_ONCE):
        other = torch.cat([-head[..., cols // 2 :], head[..., : cols // 2]], -1)
    else:
        other = torch.stack([-head[..., 1::2], head[..., ::2]], -1).flatten(-2)
    return torch.cat([head * cos + other * sin, x[..., cols:]], -1)


class DeltaCase(Case):
    def __init__(self, sizes, tokens, dtype):
        key_heads, heads, depth, size, taps = sizes
        super().__init__(tokens, dtype, ["int8", torch.float32, torch.float16])
        keys = 2 * key_heads * depth
        cols, kept, padded = keys + heads * size, torch.rand(BATCH * tokens, 1), self.span(WIDTH)
        self.ops.append(Op(Code.SCALE, padded, self.x_span, Span(Buffer.EXTRA, cols=1), scale=2))
        x = 2 * self.x * kept.view(BATCH, tokens, 1)
        span, mixed = self.product(padded, x, cols)
        gates_span, gates = self.product(padded, x, 2 * heads)
        window, memory = self.random(BATCH, cols, taps), torch.randn(BATCH, heads, depth, size)
        self.extra = decoder.Floats.of(kept)
        self.context.recurrence = decoder.Recurrence(window.data_ptr(), memory.data_ptr())
        self.tensors, self.states = [kept], [window, memory]
        filters, bias = self.random(cols, 1, taps) / taps**0.5, self.random(cols)
        rates, biases = self.random(2, heads)
        numbers = {"weight": self.floats(filters), "second": self.floats(bias)}
        self.ops.append(Op(Code.CONVOLVE, span, span, count=taps, **numbers))
        flat, pairs = span.part(keys, heads * size), span.part(0, keys).split(2 * key_heads)
        spans = flat.split(heads), pairs, flat.split(heads), gates_span.split(2)
        numbers = {"weight": self.floats(rates), "second": self.floats(biases)}
        self.ops.append(Op(Code.DELTA_RULE, *spans, limit=1e-6, **numbers))

        mixed = torch.cat([window[..., 1:], mixed.mT], -1)
        mixed = F.silu(F.conv1d(mixed, filters.float(), bias.float(), groups=cols)).mT
        pairs = F.normalize(mixed[..., :keys].unflatten(-1, (2, key_heads, depth)), dim=-1)
        query, key = pairs.repeat_interleave(heads // key_heads, 3)[..., None].unbind(2)
        value = mixed[..., keys:].unflatten(-1, (heads, 1, size))
        writes, decays = gates[..., None, None].chunk(2, 2)
        decays = -rates.float().exp()[:, None, None] * F.softplus(decays + biases[:, None, None])
        read = []
        for t in range(tokens):
            memory = memory * decays[:, t].exp()
            change = (value[:, t] - key[:, t].mT @ memory) * writes[:, t].sigmoid()
            memory = memory + key[:, t] @ change
            read.append((query[:, t].mT @ memory).flatten(1))
        self.finish(flat, torch.stack(read, 1))


class ScanCase(Case):
    def __init__(self, sizes, tokens, dtype):
        groups, heads, lines, size = sizes
        super().__init__(tokens, dtype, ["int8", torch.float32])
        cols, pair_cols = heads * lines, 2 * groups * size
        span, mixed = self.product(self.x_span, self.x.float(), cols + pair_cols + heads)
        gains, (rates, biases, skips) = 1 + self.random(span.cols) / 4, self.random(3, heads)
        self.ops.append(Op(Code.SCALE, span, span, weight=self.floats(gains), form=Form.BY_FEATURE))
        memory = torch.randn(BATCH, heads, lines, size)
        self.context.recurrence, self.states = decoder.Recurrence(0, memory.data_ptr()), [memory]
        flat, pairs = span.part(0, cols), span.part(cols, pair_cols).split(2 * groups)
        spans = flat.split(heads), pairs, flat.split(heads), span.part(cols + pair_cols, heads)
        first, second, _ = map(self.floats, (rates, biases, skips))
        self.ops.append(Op(Code.SCAN, *spans, weight=first, second=second))

        x, pairs, steps = (mixed * gains).split([cols, pair_cols, heads], -1)
        pairs = pairs.unflatten(-1, (2, groups, 1, size)).repeat_interleave(heads // groups, 3)
        x, steps = x.unflatten(-1, (heads, lines, 1)), F.softplus(steps + biases)[..., None, None]
        read = []
        for t in range(tokens):
            decay = (-rates.float().exp()[:, None, None] * steps[:, t]).exp()
            memory = memory * decay + steps[:, t] * x[:, t] @ pairs[:, t, 0]
            read.append((memory @ pairs[:, t, 1].mT + x[:, t] * skips[:, None, None]).flatten(1))
        self.finish(flat, torch.stack(read, 1))


class ByHeadCase(Case):
    """Into a latent's space and out again, with nothing between."""

    def __init__(self, sizes, tokens, format, dtype):
        heads, own, values, rank = sizes
        super().__init__(tokens, dtype, ["int8"])
        span, x = self.product(self.x_span, self.x.float(), heads * own)
        latent, out = self.span(heads * rank, Buffer.WIDE).split(heads), self.span(heads * values)
        numbers = {"weight": len(self.weights), "count": own + values}
        weight = self.matrix(heads * (own + values), rank, format).view(heads, -1, rank)
        self.ops.append(Op(Code.ABSORB, latent, span.split(heads), **numbers))
        self.ops.append(Op(Code.EXPAND, out.split(heads), latent, **numbers))
        parts = x.unflatten(-1, (heads, own)), *weight.split([own, values], 1)
        self.finish(out, torch.einsum("btho,hor,hvr->bthv", *parts).flatten(2))


class PickCase(Case):
    """Two of four groups of five experts, and each form of what experts do."""

    def __init__(self, form, tokens, dtype):
        super().__init__(tokens, dtype, ["int8"])
        count, picks, width, inner, is_softmax = 20, 3, 32, 16, form is Form.CAPPED
        logits, ranks, route = (self.span(n, Buffer.WIDE) for n in (count, count, 2 * picks))
        scores, biases = (
            self.x.float() @ self.matrix(count, WIDTH, torch.float32).T,
            self.random(count) / 8,
        )
        rule = {
            "count": 2,
            "kind": 2 - is_softmax,
            "form": Form.SOFTMAX * is_softmax,
            "limit": 1e-20,
        }
        function = Function.IDENTITY if is_softmax else Function.ROOT_SOFTPLUS
        self.ops += [
            Op(Code.ROUND, x=self.x_span),
            Op(Code.PRODUCT, logits, self.x_span, weight=0),
            Op(Code.ACTIVATE, logits, logits, kind=function),
            Op(
                Code.PICK,
                route,
                logits.split(4),
                ranks,
                weight=self.floats(biases),
                scale=2.5,
                **rule,
            ),
        ]
        scores = scores.softmax(-1) if is_softmax else F.softplus(scores).sqrt()
        groups = (scores + biases).unflatten(-1, (4, 5))
        dropped = groups.topk(rule["kind"]).values.sum(-1).topk(2, largest=False).indices
        groups = groups.scatter(2, dropped[..., None].expand(-1, -1, -1, 5), -torch.inf)
        shares = scores * torch.zeros_like(scores).scatter(-1, groups.flatten(2).topk(picks)[1], 1)
        shares = (2.5 * shares / shares.sum(-1, keepdim=True))[..., None]

        span, x = self.product(self.x_span, self.x.float(), width)
        stack, out = len(self.weights), self.span(width, Buffer.WIDE)
        rows = inner * (1 if form is Form.UNGATED else 2)
        up = self.matrix(count * rows, width, "q4").view(count, -1, width)
        down = self.matrix(count * width, inner, "q4").view(count, -1, inner)
        gate = {"kind": Function.SILU, "form": form, "limit": 0.8, "bound": 1.5}
        self.ops.append(Op(Code.EXPERTS, out, span, route, weight=stack, count=count, **gate))
        hidden = torch.einsum("btw,erw->bter", x, up)
        if form is Form.SCALES_INPUT:
            hidden, shares = hidden * shares, 1
        gates, ups = hidden[..., :inner], 1 if form is Form.UNGATED else hidden[..., inner:]
        if form is Form.CLAMPED:
            gates, ups = gates.clamp(max=0.8), ups.clamp(-0.8, 0.8)
        if form is Form.CAPPED:
            ups = 0.8 * (gates / 0.8).tanh() * 1.5 * (ups / 1.5).tanh()
        self.finish(
            out, (torch.einsum("btei,ewi->btew", F.silu(gates) * ups, down) * shares).sum(2)
        )


class ExpertsCase(Case):
    def __init__(self, sizes, tokens, format, dtype):
        count, picks, width, inner, limit = sizes
        super().__init__(tokens, dtype, ["int8"])
        scores_span, route = self.span(count, Buffer.WIDE), self.span(2 * picks, Buffer.WIDE)
        scores = self.x.float() @ self.matrix(count, WIDTH, torch.float32).T
        scales, softmax = 1 + self.random(count) / 4, decoder.Softmax(picks % 2)
        self.ops += [
            Op(Code.ROUND, x=self.x_span),
            Op(Code.PRODUCT, scores_span, self.x_span, weight=0),
            Op(Code.ROUTE, route, scores_span, kind=softmax, weight=self.floats(scales)),
        ]
        weights, picked = scores.softmax(-1).topk(picks)
        if softmax is decoder.Softmax.OVER_PICKED:
            weights /= weights.sum(-1, keepdim=True)
        shares = torch.zeros_like(scores).scatter(-1, picked, weights) * scales

        span, x = self.product(self.x_span, self.x.float(), width)
        stack, out = len(self.weights), self.span(width, Buffer.WIDE)
        up = self.matrix(count * 2 * inner, width, format).view(count, -1, width)
        down = self.matrix(count * width, inner, format).view(count, -1, inner)
        biases = [self.random(count, rows) / 4 for rows in (2 * inner, width)]
        first_bias, _ = map(self.floats, biases)
        numbers = {"weight": stack, "second": first_bias, "count": count}
        gate = {"kind": Function.SILU, "limit": limit, "scale": 1.7}
        self.ops.append(Op(Code.EXPERTS, out, span, route, **numbers, **gate))
        hidden = torch.einsum("btw,erw->bter", x, up) + biases[0]
        if limit:
            gates, ups = hidden[..., ::2].clamp(max=limit), hidden[..., 1::2].clamp(-limit, limit)
            hidden = gates * (1.7 * gates).sigmoid() * (ups + 1)
        else:
            hidden = F.silu(hidden[..., :inner]) * hidden[..., inner:]
        results = torch.einsum("btei,ewi->btew", hidden, down) + biases[1]
        self.finish(out, (results * shares[..., None]).sum(2))


_HEADS = (4, 2, 64), (3, 1, 34), (1, 1, 512), (2, 2, 2)
_LENGTHS = (1, 0), (1, 130), (3, 61), (70, 0), (150, 5)
_DTYPES = itertools.cycle([torch.float32, torch.bfloat16, torch.float16])
CASES = [
    (AttentionCase, heads, lengths, number, next(_DTYPES))
    for number, (lengths, heads) in enumerate(itertools.product(_LENGTHS, _HEADS))
] + [
    (DeltaCase, sizes, tokens, next(_DTYPES))
    for sizes in ((2, 4, 16, 128, 4), (1, 3, 21, 19, 2), (3, 3, 128, 40, 3), (1, 1, 8, 5, 1))
    for tokens in (1, 37)
]
CASES += [
    (ExpertsCase, sizes, tokens, format, next(_DTYPES))
    for sizes, format in (
        ((12, 3, 48, 40, 0.0), "q4"),
        ((5, 2, 32, 72, 1.0), "mxfp4"),
        ((2, 2, 16, 8, 0.0), "q3_k"),
        ((6, 1, 21, 19, 1.0), torch.bfloat16),
    )
    for tokens in (1, 160)
]
CASES += [
    (ScanCase, sizes, tokens, next(_DTYPES))
    for sizes in ((2, 4, 64, 128), (1, 3, 7, 21))
    for tokens in (1, 37)
]
CASES += [
    (ByHeadCase, sizes, tokens, format, next(_DTYPES))
    for sizes, format in (
        ((2, 32, 48, 512), "q4"),
        ((3, 16, 16, 72), "q6_k"),
        ((3, 5, 7, 21), torch.bfloat16),
    )
    for tokens in (1, 37)
]
CASES += [
    (PickCase, form, 20, next(_DTYPES))
    for form in (Form.CLAMPED, Form.CAPPED, Form.UNGATED, Form.SCALES_INPUT)
]


def make_case(kind, *settings):
    return kind(*settings)
