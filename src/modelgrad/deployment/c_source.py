"""A controller as one C99 file and its header, written from a recording of the policy."""

import re
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from modelgrad import storage
from modelgrad.compute.replay.kernels import Op
from modelgrad.compute.replay.program import View
from modelgrad.deployment.guard import FAULT_AFTER, ROUNDER
from modelgrad.deployment.standalone import Standalone
from modelgrad.deployment.statements import Formula, Routine, Statement, lower
from modelgrad.errors import InputError

BANNER = "// Written by modelgrad. Export the controller again rather than edit this file."
COMPARISONS = {Op.GREATER: ">", Op.AT_LEAST: ">=", Op.EQUAL: "=="}
EXPRESSIONS = {
    Op.COPY: "{0}",
    Op.ACCUMULATE: "{0}",
    Op.ADD: "({0} + {1})",
    Op.MUL: "({0} * {1})",
    Op.DIV: "({0} / {1})",
    Op.MUL_ADD: "({0} * {1} + {2})",
    Op.LERP: "blend({0}, {1}, {2})",
    Op.MAX: "larger({0}, {1})",
    Op.MIN: "smaller({0}, {1})",
    Op.ABS: "fabsf({0})",
    Op.SIGMOID: "sigmoid({0})",
    Op.SILU: "silu({0})",
    **{
        op: f"{op.name.lower()}f({{0}})"
        for op in (Op.SQRT, Op.EXP, Op.LOG, Op.SIN, Op.COS, Op.ERF, Op.TANH)
    },
}


def write_c(controller: Standalone, path: Path, overwrite: bool) -> None:
    header = path.with_suffix(".h")
    if not header.name.isprintable() or re.search(r'["\\]|\?\?', header.name):
        raise InputError(f"C cannot include a header named {header.name!r}. Choose another name.")
    for target in () if overwrite else (path, header):
        storage.check_ours(target, lambda file: file.read_bytes().startswith(BANNER.encode()))
    texts = sources(controller, identifier(path.stem), header.name)
    for target, text in zip((header, path), texts, strict=True):
        storage.write_text(target, text)


def sources(controller: Standalone, name: str, header: str) -> tuple[str, str]:
    """The header and the code, whose functions begin with `name`."""
    guarded, writer = controller.guarded, Writer(controller)
    obs, values, state = (
        len(controller.inputs + controller.future),
        len(controller.outputs),
        guarded.state_size,
    )
    step = lower(controller, {"obs": obs, "s": state}, ["action", "s"])
    follow = lower(
        lambda *inputs: [controller.follow(*inputs)],
        {"obs": obs, "applied": values, "s": state},
        ["s"],
    )
    content = {
        "banner": BANNER,
        "name": name,
        "NAME": name.upper(),
        "header": header,
        "controller": controller,
        "guarded": guarded,
        "valid": list(_valid_ranges(controller)),
        "fault_after": FAULT_AFTER,
        "step": writer.body(step),
        "follow": writer.body(follow),
        "tables": writer.tables,
        "stack_bytes": 4 * max(step.scratch_size, follow.scratch_size),
    }
    return render("header.jinja", content), render("source.jinja", content)


def render(template: str, content: Mapping[str, Any]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=jinja2.select_autoescape(["xml.jinja"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    # Between quotes in a // comment, no name can end the comment or carry it on to the next line.
    templates.filters.update(quoted=repr, literal=_literal, listed=_listed)
    return templates.get_template(template).render(content)


def _valid_ranges(controller: Standalone) -> Iterator[str]:
    guarded, place = controller.guarded, 0
    for column in guarded.layout.columns:
        (low, high), place = guarded.valid[:, place], place + column.width
        yield f", valid from {low:.7g} to {high:.7g}" * bool(max(low, -high) > -np.inf)


class Writer:
    """Turns routines into C, and gathers the constants that they read into named tables."""

    def __init__(self, controller: Standalone) -> None:
        self.tables: dict[str, np.ndarray] = {}
        tensors = [*controller.named_parameters(), *controller.named_buffers()]
        self._names = {
            tensor.data_ptr(): re.sub(r"^(guarded\.)?(policy\.)?", "", name).replace(".", "_")
            for name, tensor in tensors
        }

    def body(self, routine: Routine) -> str:
        self._places = routine.places
        lines = [f"SCRATCH float w[{routine.scratch_size}];"]
        lines += [line for each in routine.statements for line in self._statement(each)]
        return textwrap.indent("\n".join(lines), "    ")

    def _statement(self, statement: Statement) -> list[str]:
        out, formula = statement
        target = self._expression(out, "hij")
        if formula.op is Op.MATMUL:
            a, b, bias = formula.operands
            assert isinstance(a, View)
            product = f"{self._expression(a, 'hik')} * {self._expression(b, 'hkj')}"
            lines = [
                f"float sum = {self._expression(bias, 'hij')};",
                *_loop("k", a.shape[2], [f"sum += {product};"]),
                f"{target} = sum;",
            ]
            lines = lines if max(out.shape) > 1 else _block("", lines)
        else:
            value = self._expression(formula, "hij")
            value = re.sub(r"^\((?!float)(.*)\)$", r"\1", value)
            lines = [f"{target} {'+=' if formula.op is Op.ACCUMULATE else '='} {value};"]
        for index, size in reversed(list(zip("hij", out.shape, strict=True))):
            lines = _loop(index, size, lines)
        return lines

    def _expression(self, formula: Formula | View, indices: str) -> str:
        if isinstance(formula, View):
            return self._element(formula, indices)
        operands = [self._expression(operand, indices) for operand in formula.operands]
        if condition := self._condition(formula, indices):
            return f"(float){condition}"
        match formula.op, operands:
            case Op.WHERE, [flag, value, otherwise]:
                condition = self._condition(formula.operands[0], indices) or f"{flag} != 0.0f"
                return f"({condition} ? {value} : {otherwise})"
            case Op.MUL, [value, "1.0f"]:
                return value
            case Op.ADD, [value, added] if added == _literal(ROUNDER):
                return f"narrowed({value} + {added})"
            case Op.MUL_ADD, [taken, "-1.0f", value]:
                return f"({value} - {taken})"
        return EXPRESSIONS[formula.op].format(*operands)

    def _condition(self, formula: Formula | View, indices: str) -> str | None:
        """A flag as C's own logic, which is far less code on a chip with no floating point."""
        if isinstance(formula, View):
            return None
        if formula.op in COMPARISONS:
            a, b = (self._expression(operand, indices) for operand in formula.operands)
            inner = self._condition(formula.operands[0], indices)
            if inner and formula.op is Op.EQUAL and b == "0.0f":
                return f"(!{inner})"
            return f"({a} {COMPARISONS[formula.op]} {b})"
        if formula.op in (Op.MUL, Op.MAX):
            a_holds, b_holds = (self._condition(operand, indices) for operand in formula.operands)
            if a_holds and b_holds:
                return f"({a_holds} {'&&' if formula.op is Op.MUL else '||'} {b_holds})"
        return None

    def _element(self, view: View, indices: str) -> str:
        if view.buffer in self._places:
            array, start = self._places[view.buffer]
            start, strides = start + view.offset, view.strides
        else:
            # A table holds just the numbers that the loops reach, each once.
            values = view.tensor().numpy()[tuple(slice(None if s else 1) for s in view.strides)]
            if (values == values.flat[0]).all():
                return _literal(values.flat[0])
            array, start = self._table(values.ravel(), view), 0
            strides = tuple(
                int(np.prod(values.shape[axis + 1 :])) * (values.shape[axis] > 1)
                for axis in range(3)
            )
        terms = [str(start)] * (start > 0) + [
            index if stride == 1 else f"{stride} * {index}"
            for index, size, stride in zip(indices, view.shape, strides, strict=True)
            if size > 1 and stride
        ]
        element = f"{array}[{' + '.join(terms) or 0}]"
        return f"READ({element})" if array in self.tables else element

    def _table(self, values: np.ndarray, view: View) -> str:
        for name, table in self.tables.items():
            if np.array_equal(table, values):
                return name
        assert view.buffer.memory is not None
        name = f"c{len(self.tables)}_{self._names.get(view.buffer.memory.data_ptr(), 'table')}"
        self.tables[name] = values
        return name


def _loop(index: str, size: int, lines: list[str]) -> list[str]:
    if size == 1:
        return lines
    opening = f"for (int {index} = 0; {index} < {size}; {index}++) "
    return [opening + lines[0]] if len(lines) == 1 else _block(opening, lines)


def _block(opening: str, lines: list[str]) -> list[str]:
    return [opening + "{", *(f"    {line}" for line in lines), "}"]


def _literal(value: float) -> str:
    text = str(np.float32(value))
    return {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}.get(text, f"{text}f")


def _listed(values: np.ndarray) -> str:
    lines = (", ".join(map(_literal, values[at : at + 6])) for at in range(0, len(values), 6))
    return "\n".join(f"    {line}," for line in lines)


def identifier(stem: str) -> str:
    name = "_".join(re.findall(r"[A-Za-z0-9_]+", stem)).lstrip("_")
    return name if name[:1].isalpha() else f"policy_{name}".rstrip("_")
