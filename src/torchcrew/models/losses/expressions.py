"""What the script's source says of a number that multiplies or divides a tensor.

Its value does not tell `len(x)` from a 32 that was written out, or from `x.size(1)`.
"""

import ast
import dis
import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import SymInt, Tensor, fx, nn
from torch.utils.data import Dataset

from torchcrew.system.running_code import tree_of, variables_of

_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
_INSTRUCTIONS = {"BINARY_MULTIPLY", "BINARY_TRUE_DIVIDE", "INPLACE_MULTIPLY", "INPLACE_TRUE_DIVIDE"}
_METHODS = {"mul", "mul_", "multiply", "div", "div_", "divide", "true_divide"}
_BATCH_SIZE = re.compile(r"batch(_?s|$)|bsz|samples|(\b|_)bs\b", re.IGNORECASE)
_RANKS = re.compile(r"world|ranks|proc|gpus|replicas|devices", re.IGNORECASE)
_NUMBER_OF = re.compile(r"^n(_|$)|^b$|num|count|size|len", re.IGNORECASE)
# Objects hold many other sizes, such as `latent_size` and `num_classes`.
_ITEMS = re.compile(r"^(n|b|num|count|size|len)$|items|examples|sentences|images|graphs", re.I)
_SETTING = re.compile(r"\b(args|opts?|cfg|conf|config|flags|hparams|settings)(\.|\[')", re.I)
_SIZE = r"(len\([\w.]+\)|[\w.]+\.(size\(0\)|shape\[0\])|\b(batch_size|bsz?|[BNn])\b)"
_TIMES_SIZE = re.compile(rf"\*=? *{_SIZE}|{_SIZE} *\*")
_FACTORS = re.compile(r"(?:\* *(?:\w+\.)*|\b(?=\w+ *\*))(\w+)")  # The names beside a `*`.
_DEEPEST = 6
_COUNTING = re.compile(r"\b(sum|item)\((?!.*param)")
# Among a meaning's values: the batch's size is a part, or may be. Something is added up. A part
# is one of the script's settings.
BATCH, SUM, SETTING = object(), object(), object()


class Meaning(NamedTuple):
    """How a number would change if the batch grew."""

    power: int | None = None  # Of the batch's size: 0 for a constant. None if nothing shows.
    values: tuple[Any, ...] = ()  # Of its parts. One of them may stand for the batch's size.


class Floor(NamedTuple):
    """As in `max(count, 1)`."""

    least: float
    count: Any  # If a variable still holds it.
    lines: set[int]  # That compute it.
    is_whole: bool = True  # False if it is only a factor of the operand.


def read_operand(
    frame: FrameType, number: Any, samples: int, may_be_left: bool
) -> tuple[Meaning, Floor | None]:
    """Of the `number` in the product or quotient that the frame is at."""
    code, variables = frame.f_code, variables_of(frame)
    if isinstance(graph := variables.get("self"), fx.GraphModule):
        meaning = size_factor_in(graph, samples) if number == (samples or 1) else None
        return meaning or _of_value(number, samples), None
    nodes, scopes = _nodes_at(code, code.co_filename, frame.f_lasti, frame.f_lineno)
    if not nodes:
        return _of_value(number, samples), None
    left, right = (_Operand(node, scopes, variables) for node in nodes)
    # Python turns `2 * total` round before the tracer sees it.
    is_left = left.meaning(samples).power is not None or left.is_number()
    operand = left if may_be_left and (is_left or left.has_graph() < right.has_graph()) else right
    return operand.meaning(samples), operand.floor()


def size_factor_in(graph: fx.GraphModule, samples: int) -> Meaning | None:
    """That of a loss's factor which may be the batch's size, if a compiled graph has one.

    A graph has only the number, and the text of the line that it comes from.
    """
    for node in graph.graph.nodes:
        result = node.meta.get("example_value")
        is_loss = isinstance(result, Tensor) and result.requires_grad and not result.dim()
        if not (is_loss and "mul" in str(node.target)):
            continue
        frames = str(node.meta.get("stack_trace")).split('File "')
        line = [each for each in frames if "torch_function" not in each][-1]  # Not a mode's.
        factors = [getattr(each, "meta", {}).get("example_value", each) for each in node.args]
        is_variable = SymInt in map(type, factors)
        if is_variable or any(type(each) is int and each == (samples or 1) for each in factors):
            if _TIMES_SIZE.search(line):
                return Meaning(1)
            if is_variable or any(map(_ITEMS.search, _FACTORS.findall(line))):
                return _of_value(samples, samples)
    return None


@dataclass
class _Operand:
    """The expression of an operand, with the variables of the frame that has just computed it."""

    _node: ast.expr
    _scopes: tuple[ast.AST, ...]
    _variables: Mapping[str, Any]

    def meaning(self, samples: int) -> Meaning:
        return self._meaning(self._node, samples, 0)

    def is_number(self) -> bool:
        return type(self._value(self._node)) in (int, float)

    def has_graph(self) -> bool:
        values = (self._value(each) for each in ast.walk(self._node))
        return any(isinstance(each, Tensor) and each.requires_grad for each in values)

    def floor(self) -> Floor | None:
        return self._floor(self._node)

    def _floor(self, node: ast.expr) -> Floor | None:
        match node := self._steps(node)[-1]:
            case ast.Call(ast.Name("max"), [_, _] as pair) | ast.BoolOp(ast.Or(), [_, _] as pair):
                least, count = pair if isinstance(pair[0], ast.Constant) else pair[::-1]
                if isinstance(least, ast.Constant) and isinstance(least.value, int | float):
                    value = self._value(count) if len(self._bindings(count)) < 2 else None
                    return Floor(least.value, value, {each.lineno for each in self._steps(count)})
            case ast.BinOp(left, ast.Mult() | ast.Div(), right):
                for part, other in (left, right), (right, left):
                    if type(self._value(other)) in (int, float) and (floor := self._floor(part)):
                        return floor._replace(is_whole=False)
        return None

    def _steps(self, node: ast.expr) -> list[ast.expr]:
        """The expression, and those of which it is a copy, the earliest last."""
        match node:
            case ast.Call(ast.Name("int" | "float"), [inner]):
                return [node, *self._steps(inner)]
        earlier = [b.value for b in self._bindings(node) if b.line < node.lineno]
        return [node, *(self._steps(earlier[-1]) if earlier and earlier[-1] else ())]

    def _bindings(self, node: ast.expr) -> list["_Binding"]:
        found = (_bindings_in(scope).get(getattr(node, "id", "")) for scope in self._scopes)
        return next(filter(None, found), [])

    def _meaning(self, node: ast.expr, samples: int, depth: int) -> Meaning:
        of = functools.partial(self._meaning, samples=samples, depth=depth + 1)
        match node:
            case ast.Constant(value):
                return Meaning(0, (value,))
            case ast.UnaryOp(ast.USub(), inner) | ast.Call(ast.Name("int" | "float"), [inner]):
                return of(inner)
            case ast.BinOp(left, operator, right):
                return _combined(of(left), operator, of(right))
            case ast.Call(ast.Name("len"), [held]):
                return _of_size(self._value(held), 0, samples)
            case ast.Call(ast.Attribute(held, "numel" | "nelement"), []):
                sizes = (_of_size(self._value(held), dim, samples) for dim in (0, 1))
                return next((each for each in sizes if each.power == 1), Meaning())
            case (
                ast.Call(ast.Attribute(held, "size"), [dim])
                | ast.Subscript(ast.Attribute(held, "shape"), dim)
                | ast.Subscript(ast.Call(ast.Attribute(held, "size"), []), dim)
            ):
                return _of_size(self._value(held), self._value(dim), samples)
        value, bindings = self._value(node), self._bindings(node)
        meaning = Meaning()
        if len(bindings) == 1 and bindings[0].value and depth < _DEEPEST:
            meaning = of(bindings[0].value)
        texts = (ast.unparse(each) for each in (node, *(b.value for b in bindings if b.value)))
        is_added_up = any(each.is_added for each in bindings) or any(map(_COUNTING.search, texts))
        if meaning.power is None and is_added_up:
            meaning = Meaning(None, (*meaning.values, SUM))
        if type(value) not in (int, float):
            return meaning
        name, written = ast.unparse(node), [b for b in bindings if type(b.value) is ast.Constant]
        if meaning.power != 1 and value == samples and _BATCH_SIZE.search(name):
            return Meaning(1)
        # Another function may have set it since.
        is_changed = any(getattr(each.value, "value", 0) != value for each in written)
        if _RANKS.search(name) or (is_changed and meaning.power == 0):
            meaning = Meaning()
        elif isinstance(node, ast.Name) and not bindings:  # It was imported.
            meaning = Meaning(0)
        elif _SETTING.search(name) and not _BATCH_SIZE.search(name):
            meaning = Meaning(0, (SETTING,))
        elif meaning.power is None and value == samples and _is_named_as_count(node):
            meaning = _of_value(value, samples)
        return meaning._replace(values=(*meaning.values, value))

    def _value(self, node: ast.AST) -> Any:
        """None where it would take the script's own code to find it."""
        match node:
            case ast.Name(name):
                return self._variables.get(name)
            case ast.Attribute(owner, name):
                held = self._value(owner)
                attributes = held if isinstance(held, dict) else getattr(held, "__dict__", {})
                return attributes.get(name)
            case ast.Subscript(owner, key) if type(held := self._value(owner)) in (
                dict,
                list,
                tuple,
            ):
                with suppress(LookupError, TypeError):
                    return held[self._value(key)]
            case ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant()):
                return ast.literal_eval(node)
        return None


def _is_named_as_count(node: ast.expr) -> bool:
    match node:
        case ast.Name(name):
            return bool(_NUMBER_OF.search(name))
        case ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return bool(_ITEMS.search(name))
    return False


def _of_value(number: Any, samples: int) -> Meaning:
    """For a number of which nothing else is known."""
    return Meaning(None, (BATCH,) if type(number) is int and number == samples > 1 else ())


def _of_size(held: Any, dim: Any, samples: int) -> Meaning:
    if isinstance(held, nn.Parameter | Dataset):
        return Meaning(0)
    if not isinstance(held, Tensor) or held.is_nested:
        return Meaning(1 if type(held) in (list, tuple) and len(held) == samples else None)
    if type(dim) is not int or not -held.dim() <= dim < held.dim():
        return Meaning()
    # With one sample, any dimension of length 1 may be the batch's.
    batch = held.shape.index(samples) if samples in held.shape[:2] else None
    return Meaning(None if batch is None else int(dim % held.dim() == batch))


def _combined(left: Meaning, operator: ast.operator, right: Meaning) -> Meaning:
    power = None
    if left.power is not None and right.power is not None:
        if isinstance(operator, ast.Mult):
            power = left.power + right.power
        elif isinstance(operator, ast.Div | ast.FloorDiv):
            power = left.power - right.power
        elif isinstance(operator, ast.Add | ast.Sub) or not (left.power or right.power):
            power = left.power or right.power
    is_divisor = isinstance(operator, ast.Div | ast.FloorDiv)
    is_of_batch = power is None and (left.power == 1 or (right.power == 1 and not is_divisor))
    values = (*left.values, *right.values, *[BATCH] * is_of_batch)
    return Meaning(power, values)


class _Binding(NamedTuple):
    line: int  # Where it ends.
    value: ast.expr | None  # None for an argument, a loop's variable and the like.
    is_added: bool  # By `+=`.


@functools.cache
def _bindings_in(scope: ast.AST) -> dict[str, list[_Binding]]:
    values: dict[ast.AST, ast.expr] = {}
    added: set[ast.AST] = set()
    found: dict[str, list[_Binding]] = {}
    for node in reversed(list(_nodes_in(scope))):  # An assignment comes before its targets.
        match node:
            case ast.Assign([target], value) | ast.NamedExpr(target, value):
                values[target] = value
            case ast.AnnAssign(target, _, ast.expr() as value):
                values[target] = value
            case ast.AugAssign(target, ast.Add()):
                added.add(target)
            case ast.Tuple(names) if node in values:
                values.update(_unpacked(names, values[node]))
            case ast.Name(name, ast.Store()) | ast.arg(name):
                line = getattr(values.get(node), "end_lineno", None) or node.lineno
                binding = _Binding(line, values.get(node), node in added)
                found.setdefault(name, []).insert(0, binding)
    return found


def _unpacked(names: list[ast.expr], value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    match value:  # The first of `x.shape[:2]` is that of `x.shape`.
        case ast.Subscript(whole, ast.Slice(None, _, None)):
            value = whole
    for place, name in enumerate(names):
        if isinstance(name, ast.Starred):
            break
        if isinstance(value, ast.Tuple) and len(value.elts) == len(names):
            yield name, value.elts[place]
        else:
            yield name, ast.copy_location(ast.Subscript(value, ast.Constant(place)), value)


def _nodes_in(scope: ast.AST) -> Iterator[ast.AST]:
    """Each after its parts, as Python computes them, and without the functions inside."""
    for node in ast.iter_child_nodes(scope):
        if not isinstance(node, (*_SCOPES, ast.ClassDef)):
            yield from _nodes_in(node)
            yield node


@functools.cache
def _nodes_at(
    code: CodeType, file: str, offset: int, line: int
) -> tuple[tuple[ast.expr, ...], tuple[ast.AST, ...]]:
    """The operands of an instruction, and the scopes around it, the innermost first.

    Python 3.10 keeps no columns, so the line's products and quotients are counted off.
    """
    tree = tree_of(file)
    around = [
        node
        for node in ast.walk(tree)
        if isinstance(node, _SCOPES) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    if code.co_name != "<lambda>":
        around = [node for node in around if not isinstance(node, ast.Lambda)]
    scopes = (*reversed(around), tree)
    pairs, calls = [], []
    for node in _nodes_in(scopes[0]):
        match node:
            case ast.BinOp(a, ast.Mult() | ast.Div(), b) | ast.AugAssign(
                a, ast.Mult() | ast.Div(), b
            ):
                is_folded = not any(isinstance(each, ast.Name) for each in ast.walk(node))
                pairs += [(a, b)] * (node.lineno == line and not is_folded)
            case ast.Call(ast.Attribute(held, name), [*others, last]) if name in _METHODS:
                is_here = node.lineno <= line <= (node.end_lineno or 0)
                calls += [(others[0] if others else held, last)] * is_here
    spans = [range(start, end) for start, end, number in code.co_lines() if number == line]
    offsets = [
        each.offset
        for each in dis.get_instructions(code)
        if each.opname in _INSTRUCTIONS
        or (each.opname == "BINARY_OP" and each.argrepr.rstrip("=") in ("*", "/"))
        if any(each.offset in span for span in spans)
    ]
    if offset in offsets:
        return pairs[offsets.index(offset)] if len(offsets) == len(pairs) else (), scopes
    return calls[0] if len(calls) == 1 else (), scopes
