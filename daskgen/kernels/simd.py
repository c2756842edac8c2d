"""Word and vector intrinsics for kernels, in portable LLVM IR.

Offsets count bytes from the start of a contiguous array. As with Numba's own indexing, they are
checked only under NUMBA_BOUNDSCHECK=1.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))


def define_intrinsic(return_type: Any, emit: Callable[..., Any]) -> Any:
    """Make `emit(builder, *arguments)` callable from kernels.

    It receives arrays as byte pointers, and integers as 64 bits.
    """

    def generate_code(context: Any, builder: Any, signature: Any, argument_tuple: Any) -> Any:
        arguments = []
        for value_type, value in zip(
            signature.args[0], cgutils.unpack_tuple(builder, argument_tuple[0]), strict=True
        ):
            if isinstance(value_type, types.Array):
                arguments.append(_get_byte_pointer(context, builder, value_type, value))
            elif isinstance(value_type, types.Integer):
                arguments.append(context.cast(builder, value, value_type, types.int64))
            else:
                arguments.append(value)
        value = emit(builder, *arguments)
        if isinstance(value, tuple):
            return context.make_tuple(builder, return_type, value)
        return context.get_dummy_value() if return_type is types.void else value

    def declare_signature(_: Any, *arguments: Any) -> Any:
        return return_type(types.StarArgTuple.from_types(arguments)), generate_code

    return intrinsic(declare_signature)


def _get_byte_pointer(context: Any, builder: Any, value_type: Any, value: Any) -> Any:
    array = context.make_array(value_type)(context, builder, value)
    pointer = builder.gep(builder.bitcast(array.data, I8.as_pointer()), [I64(0)])
    if context.enable_boundscheck:
        pointer.bounds = context, builder.mul(array.nitems, array.itemsize)
    return pointer


def compute_address(builder: Any, base: Any, offset: Any, value_type: Any) -> Any:
    """Return a pointer to the `value_type` at `offset` bytes after `base`."""
    offset = I64(offset) if isinstance(offset, int) else offset
    if hasattr(base, "bounds"):
        context, size = base.bounds
        for byte in (offset, builder.add(offset, I64(context.get_abi_sizeof(value_type) - 1))):
            cgutils.do_boundscheck(context, builder, byte, size)
    return builder.bitcast(builder.gep(base, [offset]), value_type.as_pointer())


def emit_load(builder: Any, base: Any, offset: Any, value_type: Any) -> Any:
    return builder.load(compute_address(builder, base, offset, value_type), align=1)


def emit_store(builder: Any, base: Any, offset: Any, value: Any) -> None:
    builder.store(value, compute_address(builder, base, offset, value.type), align=1)


def build_constant(value_type: Any, values: Any) -> Any:
    values = list(values)
    return ir.Constant(ir.VectorType(value_type, len(values)), values)


def emit_splat(builder: Any, value: Any, lanes: int) -> Any:
    """Emit a vector with `value` in every lane."""
    undefined = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    first_lane = builder.insert_element(undefined, value, I32(0))
    return builder.shuffle_vector(first_lane, undefined, build_constant(I32, [0] * lanes))


def call_intrinsic(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    """Call an LLVM intrinsic."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, name), arguments
    )


def _compare_lanes(builder: Any, vector: Any, value: Any) -> Any:
    """Return a 32-bit mask of the lanes that equal `value`."""
    is_equal = builder.icmp_unsigned("==", vector, emit_splat(builder, value, 32))
    return builder.zext(builder.bitcast(is_equal, I32), I64)


def _emit_match_bytes(builder: Any, text: Any, offset: Any, byte: Any) -> Any:
    vector = emit_load(builder, text, offset, ir.VectorType(I8, 32))
    return _compare_lanes(builder, vector, builder.trunc(byte, I8))


def _emit_match_alleles(builder: Any, text: Any, offset: Any, reference_call: Any) -> Any:
    pairs = ir.VectorType(I16, 32)
    expected = builder.bitcast(emit_splat(builder, builder.trunc(reference_call, I32), 16), pairs)
    difference = builder.xor(emit_load(builder, text, offset, pairs), expected)
    return tuple(_compare_lanes(builder, difference, I16(ord(c) ^ ord("0"))) for c in "01.")


def _emit_transpose_16x16(
    builder: Any,
    source: Any,
    source_offset: Any,
    source_stride: Any,
    target: Any,
    target_offset: Any,
    target_stride: Any,
) -> None:
    rows = [
        emit_load(
            builder,
            source,
            builder.add(source_offset, builder.mul(source_stride, I64(i))),
            ir.VectorType(I32, 16),
        )
        for i in range(16)
    ]
    shuffle_masks = [
        build_constant(I32, (h + i // 2 + 16 * (i % 2) for i in range(16))) for h in (0, 8)
    ]
    for _ in range(4):  # four perfect shuffles
        rows = [
            builder.shuffle_vector(rows[i], rows[i + 8], h) for i in range(8) for h in shuffle_masks
        ]
    for i, row in enumerate(rows):
        emit_store(
            builder, target, builder.add(target_offset, builder.mul(target_stride, I64(i))), row
        )


def _emit_add_8_scaled(
    builder: Any, target: Any, target_offset: Any, source: Any, source_offset: Any, scale: Any
) -> None:
    floats = ir.VectorType(ir.DoubleType(), 8)
    scaled = builder.fmul(
        emit_load(builder, source, source_offset, floats), emit_splat(builder, scale, 8)
    )
    emit_store(
        builder,
        target,
        target_offset,
        builder.fadd(emit_load(builder, target, target_offset, floats), scaled),
    )


popcount = define_intrinsic(types.int64, lambda builder, word: builder.ctpop(word))
count_trailing_zeros = define_intrinsic(
    types.int64, lambda builder, word: builder.cttz(word, I1(0))
)
shift_right = define_intrinsic(types.int64, lambda builder, word, bits: builder.lshr(word, bits))

get_byte = define_intrinsic(
    types.int64, lambda b, data, offset: b.zext(emit_load(b, data, offset, I8), I64)
)
get_word = define_intrinsic(types.int64, lambda b, data, offset: emit_load(b, data, offset, I64))
set_byte = define_intrinsic(
    types.void,
    lambda b, data, offset, value: emit_store(b, data, offset, b.trunc(value, I8)),
)
set_16_bits = define_intrinsic(
    types.void,
    lambda b, data, offset, x: emit_store(b, data, offset, b.trunc(x, I16)),
)
set_32_bits = define_intrinsic(
    types.void,
    lambda b, data, offset, x: emit_store(b, data, offset, b.trunc(x, I32)),
)
get_16_bits = define_intrinsic(
    types.int64, lambda b, data, offset: b.zext(emit_load(b, data, offset, I16), I64)
)
get_32_bits = define_intrinsic(
    types.int64, lambda b, data, offset: b.zext(emit_load(b, data, offset, I32), I64)
)

# copy_64_bytes(data, source, target) moves bytes within one array.
copy_64_bytes = define_intrinsic(
    types.void,
    lambda b, data, source, target: emit_store(
        b, data, target, emit_load(b, data, source, ir.VectorType(I8, 64))
    ),
)
# fill_64_bytes(data, offset, pattern) repeats four bytes.
fill_64_bytes = define_intrinsic(
    types.void,
    lambda b, data, offset, pattern: emit_store(
        b, data, offset, emit_splat(b, b.trunc(pattern, I32), 16)
    ),
)
# match_bytes(text, offset, byte) has a bit for each of 32 bytes that equals `byte`.
match_bytes = define_intrinsic(types.int64, _emit_match_bytes)
# match_alleles(text, offset, reference_call) reads 16 calls delimited like the four bytes "0|0\t",
# and returns masks of their 32 alleles that are "0", "1" and ".".
match_alleles = define_intrinsic(types.UniTuple(types.int64, 3), _emit_match_alleles)
# add_8_scaled(target, offset, source, offset, scale) adds a multiple of eight float64 to eight
# others.
add_8_scaled = define_intrinsic(types.void, _emit_add_8_scaled)
# transpose_16x16(source, start, stride, target, start, stride) moves 32-bit words.
transpose_16x16 = define_intrinsic(types.void, _emit_transpose_16x16)
