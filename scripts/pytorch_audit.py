#!/usr/bin/env python3
"""Prints tests/data/pytorch-audit.json: PyTorch's values and gradients, in f64, for each op that
tests/suite/audit checks.

An operand cycles through a pool of values that F16 and BF16 both hold exactly, from an offset that
its position gives. So the file needs only the pools, the shapes, and a sample of each result.
"""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

SAMPLE = 40
Operand = tuple[str, list[int]]
CASES: list[dict[str, Any]] = []


def exact(values: Tensor) -> list[float]:
    return (values.bfloat16().double() * 256).round().div(256).tolist()


def signed(sizes: list[float]) -> list[float]:
    return torch.tensor([0.0, *sizes, *(-size for size in sizes)]).bfloat16().double().tolist()


torch.manual_seed(0)
POOLS: dict[str, list[float]] = {
    "normal": exact((torch.randperm(211) - 105.5) / 64),
    "small": exact((torch.randperm(127) - 63.5) / 128),
    "positive": exact(torch.rand(53) * 2 + 0.25),
    "unit": [0.0, 1.0, 0.25, 1.0, 0.0, 0.875, 0.5],
    "ties": [1.0, -1.0, 1.0, 0.0, 1.0, 1.0, -1.0],
    "ones": [1.0],
    "zeros": [0.0],
    "confident": [20.0, -110.0],
    "verdicts": [0.0, 1.0],
    # Kinks, and the inputs at which e^x or x^3 overflows F16 and F32.
    "extreme": signed([2**-13, 0.5, 1, 3, 6, 9, 12, 20, 42, 95, 110, 300, 2**14]),
    "huge": signed([1e-30, 1e5, 1e9, 1e14, 1e18, 1e30, 1e38]),
    "large": exact(torch.randperm(31) * 256.0 + 512),
}


def fill(pool: str, shape: list[int], position: int) -> Tensor:
    values = torch.tensor(POOLS[pool], dtype=torch.float64)
    return values[(torch.arange(torch.Size(shape).numel()) + 17 * position) % len(values)].reshape(shape)


def sample(result: Tensor) -> list[float]:
    flat = result.detach().flatten()
    step = 1 if len(flat) <= SAMPLE else (len(flat) // SAMPLE) | 1
    return [float(f"{value:.7g}") for value in flat[::step].tolist()]


def case(name: str, op: Callable[..., Tensor], *operands: Operand, dy: str = "normal") -> None:
    """`name` is the op, then after a space anything that tells its cases apart."""
    inputs = [fill(pool, shape, at).requires_grad_() for at, (pool, shape) in enumerate(operands)]
    y = op(*inputs)
    y.backward(fill(dy, list(y.shape), 7))
    results = [y, *(torch.zeros_like(x) if x.grad is None else x.grad for x in inputs)]
    CASES.append({"name": name, "operands": operands, "dy": dy, "shape": list(y.shape), "results": [sample(r) for r in results]})


def normal(*shape: int) -> Operand:
    return ("normal", list(shape))


def small(*shape: int) -> Operand:
    return ("small", list(shape))


def positive(*shape: int) -> Operand:
    return ("positive", list(shape))


def whole(pool: str) -> Operand:
    return (pool, [len(POOLS[pool])])


def index(shape: list[int], step: int, limit: int) -> Tensor:
    return (torch.arange(torch.Size(shape).numel()) * step % limit).reshape(shape)


def activations() -> None:
    curves: dict[str, Callable[[Tensor], Tensor]] = {
        "relu": F.relu,
        "relu2": lambda x: F.relu(x) ** 2,
        "relu6": F.relu6,
        "leaky_relu": lambda x: F.leaky_relu(x, 0.125),
        "elu": lambda x: F.elu(x, 1.5),
        "selu": F.selu,
        "sigmoid": torch.sigmoid,
        "hard_sigmoid": F.hardsigmoid,
        "silu": F.silu,
        "hard_swish": F.hardswish,
        "mish": F.mish,
        "gelu_erf": F.gelu,
        "gelu": lambda x: F.gelu(x, approximate="tanh"),
        "tanh": torch.tanh,
        "erf": torch.erf,
        "abs": torch.abs,
        "neg": torch.neg,
        "clamp": lambda x: x.clamp(-1, 3),
    }
    for name, curve in curves.items():
        case(name, curve, normal(2, 9))
        for pool in ("extreme", "huge"):
            case(f"{name} {pool}", curve, whole(pool), dy="positive")
    for pool in ("extreme", "huge"):
        case(f"silu_mul {pool}", lambda gate, up: F.silu(gate) * up, whole(pool), small(len(POOLS[pool])))
    case("swiglu", lambda x: F.silu(x[:, :5]) * x[:, 5:], normal(3, 10))
    case("prelu", F.prelu, ("extreme", [3, 3, 3]), small(3))
    case("prelu long", F.prelu, ("ties", [2048, 2, 3]), small(2), dy="ones")


def losses() -> None:
    pairs: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "mse": F.mse_loss,
        "huber": lambda x, target: F.huber_loss(x, target, delta=1.5),
        "bce": F.binary_cross_entropy_with_logits,
    }
    for name, loss in pairs.items():
        case(name, loss, normal(3, 7), ("unit", [3, 7]), dy="ones")
        case(f"{name} extreme", loss, whole("extreme"), ("unit", whole("extreme")[1]), dy="ones")
        case(f"{name} long", loss, ("ones", [32768]), ("zeros", [32768]), dy="large")
    for name in ("huber", "bce"):
        case(f"{name} huge", pairs[name], whole("huge"), ("unit", whole("huge")[1]), dy="ones")
    case("bce confident", pairs["bce"], whole("confident"), ("verdicts", [2]), dy="large")
    for name, classes in {"nll": F.nll_loss, "cross_entropy": F.cross_entropy}.items():
        for label, operand in {"": normal(4, 5), " extreme": ("extreme", [6, 5]), " long": positive(4096, 5)}.items():
            case(name + label, lambda x: classes(x, index([len(x)], 2, 5)), operand, dy="positive")
    for name, normalize in {"softmax": F.softmax, "log_softmax": F.log_softmax}.items():
        for dim in (0, 1):
            case(f"{name}_{dim}", lambda x: normalize(x, dim), normal(4, 6))
            case(f"{name}_{dim} extreme", lambda x: normalize(x, dim), ("extreme", [5, 5]))
            case(f"{name}_{dim} long", lambda x: normalize(x, dim), ("zeros", [2, 8192][:: 2 * dim - 1]), dy="large")


def recurrent(cell: Callable[..., Any], states: int) -> Callable[..., Tensor]:
    def run(x: Tensor, *weights: Tensor) -> Tensor:
        zeros = x.new_zeros(len(x), weights[1].shape[1])
        state: Any = (zeros, zeros) if states == 2 else zeros
        outputs = []
        for step in x.unbind(1):
            state = cell(step, state, *weights)
            outputs.append(state[0] if states == 2 else state)
        return torch.stack(outputs, 1)

    return run


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2).flatten(-2)


def layers() -> None:
    for label, batch, dy in (("", 3, "normal"), (" long", 2048, "positive")):
        case("linear" + label, F.linear, positive(batch, 2, 5), small(4, 5), small(4), dy=dy)
        case(f"embedding_{batch}", lambda table: F.embedding(index([batch, 2], 2, 3), table), normal(4, 5), dy=dy)
        case("layer_norm" + label, lambda x, w, b: F.layer_norm(x, [6], w, b, 1e-3), normal(batch, 6), positive(6), small(6), dy=dy)
        case("rms_norm" + label, lambda x, w: F.rms_norm(x, [6], w, 1e-3), positive(batch, 6), positive(6), dy=dy)
        channels = (normal(batch, 4, 3), positive(4), small(4))
        case("group_norm" + label, lambda x, w, b: F.group_norm(x, 2, w, b, 1e-3), *channels, dy=dy)
        case("batch_norm" + label, lambda x, w, b: F.batch_norm(x, None, None, w, b, True, eps=1e-3), *channels, dy=dy)
        running = (torch.zeros(4).double(), torch.ones(4).double())
        case("batch_norm_eval" + label, lambda x, w, b: F.batch_norm(x, *running, w, b, False, eps=1e-3), *channels, dy=dy)
        case("conv1d" + label, lambda x, w, b: F.conv1d(x, w, b, 2, 1), positive(batch, 2, 6), small(3, 2, 3), small(3), dy=dy)
        case("conv2d" + label, lambda x, w, b: F.conv2d(x, w, b, 2, 1), positive(batch, 2, 5, 4), small(3, 2, 3, 3), small(3), dy=dy)
        case("conv_transpose1d" + label, lambda x, w, b: F.conv_transpose1d(x, w, b, 2, 1, 1), positive(batch, 2, 3), small(2, 3, 3), small(3), dy=dy)
        case("conv_transpose2d" + label, lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, 1), positive(batch, 2, 2, 3), small(2, 3, 3, 3), small(3), dy=dy)
        for name, interleaved in (("rope", False), ("rope_i", True)):
            case(name + label, lambda x, cos, sin: rope(x, cos, sin, interleaved), positive(batch, 2, 3, 4), small(3, 2), small(3, 2), dy=dy)
        heads = positive(batch, 1, 3, 4)
        case("attention" + label, F.scaled_dot_product_attention, heads, heads, heads, small(3, 3), dy=dy)
    case("layer_norm extreme", lambda x, w, b: F.layer_norm(x, [9], w, b, 1e-3), ("extreme", [3, 9]), positive(9), small(9))
    case("rms_norm extreme", lambda x, w: F.rms_norm(x, [9], w, 1e-3), ("extreme", [3, 9]), positive(9))
    case("group_norm extreme", lambda x, w, b: F.group_norm(x, 2, w, b, 1e-3), ("extreme", [2, 4, 3]), positive(4), small(4))
    case("batch_norm extreme", lambda x, w, b: F.batch_norm(x, None, None, w, b, True, eps=1e-3), ("extreme", [3, 4, 3]), positive(4), small(4))
    for name, run, gates in (("lstm", recurrent(torch.lstm_cell, 2), 4), ("gru", recurrent(torch.gru_cell, 1), 3)):
        weights = (small(2 * gates, 3), small(2 * gates, 2), small(2 * gates), small(2 * gates))
        case(name, run, normal(2, 4, 3), *weights)
        case(f"{name} wide", run, positive(2048, 1, 3), *weights, dy="positive")
        case(f"{name} long", run, positive(1, 600, 3), *weights, dy="positive")
        case(f"{name} extreme", run, ("extreme", [3, 3, 3]), *weights)
    case("pixel_shuffle", lambda x: F.pixel_shuffle(x, 2), normal(2, 8, 2, 3))
    case("pixel_unshuffle", lambda x: F.pixel_unshuffle(x, 2), normal(2, 2, 4, 6))
    case("replication_pad2d", lambda x: F.pad(x, [1, 1, 1, 1], "replicate"), normal(2, 2, 3, 2))


def images() -> None:
    poolings: dict[str, Callable[..., Tensor]] = {"max_pool2d": F.max_pool2d, "avg_pool2d": F.avg_pool2d}
    for name, pool in poolings.items():
        case(f"{name}_2", lambda x: pool(x, 2), normal(2, 2, 4, 6))
        case(f"{name}_2 ties", lambda x: pool(x, 2), ("ties", [2, 1, 4, 4]))
        case(f"{name}_2 remainder", lambda x: pool(x, 2), normal(2, 1, 5, 3))
        case(f"{name}_overlapping", lambda x: pool(x, (3, 2), (2, 1)), normal(2, 2, 8, 5))
    case("avg_pool2d_48 long", lambda x: F.avg_pool2d(x, 48), positive(1, 2, 48, 48), dy="large")
    for name, size in {"double": (6, 8), "uneven": (7, 3)}.items():
        case(f"upsample_nearest1d_{name}", lambda x: F.interpolate(x, size[0]), normal(2, 2, 3))
        case(f"upsample_nearest2d_{name}", lambda x: F.interpolate(x, size), normal(2, 2, 3, 4))
    for name, corners in {"": False, "_corners": True}.items():
        case(f"upsample_bilinear2d{name}", lambda x: F.interpolate(x, (7, 3), mode="bilinear", align_corners=corners), normal(2, 2, 3, 4))
    case("upsample_bilinear2d_scaled", lambda x: F.interpolate(x, scale_factor=(1.5, 2.3), mode="bilinear"), normal(2, 2, 3, 4))


def rules() -> None:
    """The rest of candle-core's backward rules, and the methods that it builds from them."""
    unary: dict[str, Callable[[Tensor], Tensor]] = {
        "exp": torch.exp, "sin": torch.sin, "cos": torch.cos, "sqr": torch.square,
        "affine": lambda x: 3 * x - 1, "round": lambda x: x.round() + x.floor() + x.ceil() + x.sign() + x,
        "copy": torch.clone, "to_dtype": torch.clone, "reshape": lambda x: x.transpose(0, 2).reshape(4, 6),
        "permute": lambda x: x.permute(2, 0, 1), "narrow": lambda x: x[:, 1:2, 1:3], "flip": lambda x: x.flip(1, 2),
        "roll": lambda x: x.roll(1, 2), "repeat": lambda x: x.repeat(2, 1, 2), "pad": lambda x: F.pad(x, [1, 2]),
        "sort": lambda x: x.sort().values, "cumsum": lambda x: x.cumsum(1), "unfold": lambda x: x.unfold(1, 2, 1),
        "unfold_apart": lambda x: x.unfold(0, 2, 2),
    }
    for name, op in unary.items():
        case(name, op, normal(2, 3, 4))
    for name, op in {"log": torch.log, "sqrt": torch.sqrt, "recip": torch.reciprocal, "powf": lambda x: x**1.5}.items():
        case(name, op, positive(2, 5))
    case("recip large", torch.reciprocal, whole("large"), dy="large")
    case("norm", torch.norm, normal(2, 5))
    case("norm zero", torch.norm, ("zeros", [2, 5]))
    reductions: dict[str, Callable[[Tensor, int], Tensor]] = {
        "sum": torch.sum, "mean": torch.mean, "var": torch.var, "max": torch.amax, "min": torch.amin,
        "log_sum_exp": torch.logsumexp,
    }
    for name, reduce in reductions.items():
        for label, operand in {"": normal(3, 4, 2), " ties": ("ties", [2, 5, 2]), " long": positive(1, 4096, 2)}.items():
            case(name + label, lambda x: reduce(x, 1), operand, dy="positive")
    binary: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "add": torch.add, "sub": torch.sub, "mul": torch.mul, "div": torch.div, "maximum": torch.maximum,
        "minimum": torch.minimum, "cat": lambda a, b: torch.cat([a, b, a], 1), "where": lambda a, b: torch.where(a > 0, a, b),
    }
    for name, combine in binary.items():
        case(name, combine, normal(3, 4), positive(3, 4))
        if name != "div":
            case(f"{name}_itself", lambda x: combine(x, x), positive(3, 4))
    case("div large", torch.div, whole("large"), whole("large"), dy="large")
    case("pow", torch.pow, positive(3, 4), normal(3, 4))
    case("broadcast", torch.mul, normal(3, 2, 4), normal(2, 1))
    case("broadcast long", torch.mul, positive(2048, 2, 2), positive(2, 1), dy="positive")
    case("matmul", torch.matmul, normal(2, 3, 4), normal(2, 4, 5))
    case("matmul long", torch.matmul, positive(2, 4096), positive(4096, 2))
    case("matmul_itself", lambda x: x @ x.mT, normal(2, 3, 4))
    case("matmul_broadcast", torch.matmul, normal(2, 3, 4), normal(4, 5))
    case("matmul_transposed_broadcast", lambda a, b: a.mT @ b, normal(2, 4, 3), normal(4, 5))
    case("slice_scatter", lambda x, part: x.slice_scatter(part, 1, 1, 3), normal(2, 4), normal(2, 2))
    case("slice_assign", lambda x, part: x.slice_scatter(part, 1, 1, 3), normal(2, 4), normal(2, 2))
    case("scatter", lambda x, part: x.scatter(1, index([2, 3], 2, 5), part), normal(2, 5), normal(2, 3))
    case("scatter whole", lambda x, part: x.scatter(1, index([2, 5], 2, 5), part), normal(2, 5), normal(2, 5))
    for label, count in (("", 7), (" whole", 5), (" long", 4096)):
        rows, each = index([count], 2, 5), index([2, count], 2, 5)
        case("scatter_add" + label, lambda x, part: x.scatter_add(1, each, part), normal(2, 5), positive(2, count))
        case("index_add" + label, lambda x, part: x.index_add(1, rows, part), normal(2, 5), positive(2, count))
        if count != 5:
            case(f"gather_{count}", lambda x: x.gather(1, each), normal(2, 5), dy="positive")
            case(f"index_select_{count}", lambda x: x.index_select(1, rows), normal(2, 5), dy="positive")


def main() -> None:
    for group in (activations, losses, layers, images, rules):
        group()
    lines = ",\n".join(json.dumps(each, separators=(",", ":")) for each in CASES)
    print(f'{{"torch":"{torch.__version__}","pools":{json.dumps(POOLS)},"cases":[\n{lines}\n]}}')


if __name__ == "__main__":
    main()
