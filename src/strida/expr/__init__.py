"""Lazy tensors, for building models by hand: `from strida import expr as E`, then `strida.build`.

The public interface is the names in `__all__`. The modules of this package may change between releases.
"""

from strida.expr import arithmetic, assembly, dimensions, indexing, splicing, updating  # noqa: F401 (for Expr)
from strida.expr.arithmetic import matmul, where
from strida.expr.callback import call_python
from strida.expr.control import cond, while_loop
from strida.expr.elementwise import (
    abs,
    arccos,
    arcsin,
    arctan,
    ceil,
    clip,
    cos,
    cosh,
    elu,
    erf,
    exp,
    floor,
    gelu,
    hardsigmoid,
    hardswish,
    isinf,
    isnan,
    leaky_relu,
    log,
    maximum,
    minimum,
    relu,
    round,
    sigmoid,
    sign,
    silu,
    sin,
    sinh,
    softplus,
    sqrt,
    tan,
    tanh,
)
from strida.expr.expression import Expr
from strida.expr.gradients import grad
from strida.expr.layers import (
    avg_pool,
    batch_norm,
    conv,
    conv_transpose,
    layer_norm,
    log_softmax,
    max_pool,
    resize,
    rms_norm,
    softmax,
)
from strida.expr.onnx_operators import op
from strida.expr.ordering import argsort, sort, take_along_axis, top_k
from strida.expr.promotion import astype
from strida.expr.recording import const, input, parameter
from strida.expr.reductions import all, any, argmax, argmin, cumsum, max, mean, min, prod, sum
from strida.expr.shapes import (
    arange,
    broadcast_to,
    concat,
    convert,
    expand_dims,
    flatten,
    full,
    ones,
    pad,
    reshape,
    split,
    squeeze,
    stack,
    swapaxes,
    tile,
    transpose,
    zeros,
)

__all__ = [
    "Expr", "abs", "all", "any", "arange", "arccos", "arcsin", "arctan", "argmax", "argmin", "argsort", "astype",
    "avg_pool", "batch_norm", "broadcast_to", "call_python", "ceil", "clip", "concat", "cond", "const", "conv",
    "conv_transpose", "convert", "cos", "cosh", "cumsum", "elu", "erf", "exp", "expand_dims", "flatten", "floor",
    "full", "gelu", "grad", "hardsigmoid", "hardswish", "input", "isinf", "isnan", "layer_norm", "leaky_relu", "log",
    "log_softmax", "matmul", "max", "max_pool", "maximum", "mean", "min", "minimum", "ones", "op", "pad", "parameter",
    "prod", "relu", "reshape", "resize", "rms_norm", "round", "sigmoid", "sign", "silu", "sin", "sinh", "softmax",
    "softplus", "sort", "split", "sqrt", "squeeze", "stack", "sum", "swapaxes", "take_along_axis", "tan", "tanh",
    "tile", "top_k", "transpose", "where", "while_loop", "zeros",
]  # fmt: skip
