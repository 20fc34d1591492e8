"""The machine-level pieces that Numba has no words for: pointers, atomics and vector registers."""

from typing import Any

from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils, config

_FEATURES = binding.get_host_cpu_features()
# Floats in one vector register, and how many vectors a tile's row spans without spilling.
LANES, SPAN = (16, 4) if _FEATURES.get("avx512f") else (8, 2)
# Whether two bfloat16 products take the time of one in float32. Only AMD's cores are that quick.
# LLVM cannot do without the instruction, so Numba must be compiling for this very CPU.
_IS_HOST = config.CPU_NAME is None and config.CPU_FEATURES is None  # type: ignore[attr-defined]
HAS_PAIRS = bool(_IS_HOST and _FEATURES.get("avx512bf16") and _FEATURES.get("sse4a"))

# Callers leave out the first argument, which Numba supplies.
intrinsic: Any = extending.intrinsic
_FLOAT, _INT, _LONG = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_FLOAT, LANES)


@intrinsic
def floats_at(_: Any, address: Any) -> Any:
    """An integer address as a pointer to float32."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], _FLOAT.as_pointer())

    return types.CPointer(types.float32)(types.int64), generate


@intrinsic
def fetch_and_add(_: Any, address: Any, amount: Any) -> Any:
    """Atomically add to the int64 at this address, and return what it held."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        counter = builder.inttoptr(arguments[0], _LONG.as_pointer())
        return builder.atomic_rmw("add", counter, arguments[1], "seq_cst")

    return types.int64(types.int64, types.int64), generate


@intrinsic
def copy_four(_: Any, out: Any, source: Any) -> Any:
    """Copy four floats from one address to another."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        pointer = ir.VectorType(_FLOAT, 4).as_pointer()
        target, origin = (builder.inttoptr(each, pointer) for each in arguments)
        builder.store(builder.load(origin, align=4), target, align=4)

    return types.void(types.int64, types.int64), generate


@intrinsic
def transpose_tile(_: Any, out: Any, out_stride: Any, source: Any, stride: Any) -> Any:
    """Write the transpose of a square of LANES floats a side. The rows' strides are in bytes."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        def row_at(address: Any, stride: Any, row: int) -> Any:
            start = builder.add(address, builder.mul(stride, _LONG(row)))
            return builder.inttoptr(start, _VECTOR.as_pointer())

        rows = [
            builder.load(row_at(arguments[2], arguments[3], row), align=4) for row in range(LANES)
        ]
        riffle = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
        halves = [ir.VectorType(_INT, LANES)(each) for each in (riffle[:LANES], riffle[LANES:])]
        # Each riffle rotates the bits of a number's place by one, until row and column are swapped.
        for _round in range(LANES.bit_length() - 1):
            pairs = zip(rows[: LANES // 2], rows[LANES // 2 :], strict=True)
            rows = [builder.shuffle_vector(*pair, half) for pair in pairs for half in halves]
        for row, vector in enumerate(rows):
            builder.store(vector, row_at(arguments[0], arguments[1], row), align=4)

    return types.void(*[types.int64] * 4), generate


def matrix_tile(rows: int, vectors: int, paired: bool = False) -> Any:
    """A function that computes one tile of out = bias + a @ b, with the sums held in registers.

    Each matrix is (address, row stride, column stride) in bytes, and only `a` may have gaps between
    its columns. `extent` is (rows, inner size, columns) left from the tile's corner.
    If `paired`, each place of `a` and `b` holds two bfloat16 that are neighbours on the inner axis.
    """

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        extent, out, a, b, bias = (cgutils.unpack_tuple(builder, each) for each in arguments)

        def call(name: str, result: Any, *values: Any) -> Any:
            signature = ir.FunctionType(result, [value.type for value in values])
            function = cgutils.get_or_insert_function(builder.module, signature, name)
            return builder.call(function, values)

        def spread(value: Any) -> Any:
            single = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _INT(0))
            return builder.shuffle_vector(single, single, ir.VectorType(_INT, LANES)(None))

        def element(matrix: Any, row: Any, column: Any) -> Any:
            offset = builder.add(builder.mul(row, matrix[1]), builder.mul(column, matrix[2]))
            return builder.gep(builder.inttoptr(matrix[0], ir.IntType(8).as_pointer()), [offset])

        def vector_at(matrix: Any, row: Any, vector: int) -> Any:
            start = builder.bitcast(element(matrix, row, _LONG(0)), _VECTOR.as_pointer())
            return builder.gep(start, [_LONG(vector)])

        # A tile of one vector serves the ragged right edge, so it touches only the columns left.
        lanes = ir.VectorType(_INT, LANES)(list(range(LANES)))
        inside = builder.icmp_signed("<", lanes, spread(builder.trunc(extent[2], _INT)))
        mask = inside if vectors == 1 else inside.type([1] * LANES)

        def load(*where: Any) -> Any:
            name = f"llvm.masked.load.v{LANES}f32.p0"
            return call(name, _VECTOR, vector_at(*where), _INT(4), mask, _VECTOR(None))

        def multiply_add(left: Any, right: Any, total: Any) -> Any:
            if not paired:
                return call(f"llvm.fmuladd.v{LANES}f32", _VECTOR, left, right, total)
            pairs = (builder.bitcast(each, lanes.type) for each in (left, right))
            return call("llvm.x86.avx512bf16.dpbf16ps.512", _VECTOR, total, *pairs)

        # Rows past the bottom edge repeat the last one, which is cheaper than branching.
        last = builder.sub(extent[0], _LONG(1))
        row_indices = [call("llvm.smin.i64", _LONG, _LONG(row), last) for row in range(rows)]
        sums = [
            [cgutils.alloca_once_value(builder, load(bias, row, each)) for each in range(vectors)]
            for row in row_indices
        ]
        with cgutils.for_range(builder, extent[1]) as inner:
            right = [load(b, inner.index, each) for each in range(vectors)]
            for row, totals in zip(row_indices, sums, strict=True):
                scalar = builder.bitcast(element(a, row, inner.index), _FLOAT.as_pointer())
                left = spread(builder.load(scalar))
                for value, total in zip(right, totals, strict=True):
                    builder.store(multiply_add(left, value, builder.load(total)), total)

        def store(count: int) -> None:
            first = ir.VectorType(_INT, count)(list(range(count)))
            for row, totals in zip(row_indices, sums, strict=True):
                for each, total in enumerate(map(builder.load, totals)):
                    part = builder.shuffle_vector(total, total, first)
                    target = builder.bitcast(vector_at(out, row, each), part.type.as_pointer())
                    builder.store(part, target, align=4)

        # Without AVX-512, a masked store takes an AMD core as long as many plain ones.
        columns = call("llvm.smin.i64", _LONG, extent[2], _LONG(LANES))
        for count in range(1 if vectors == 1 else LANES, LANES + 1):
            with builder.if_then(builder.icmp_signed("==", columns, _LONG(count))):
                store(count)

    @intrinsic
    def tile(_: Any, extent: Any, out: Any, a: Any, b: Any, bias: Any) -> Any:
        return types.void(*[types.UniTuple(types.int64, 3)] * 5), generate

    return tile
