"""The gather kernel: a strided copy to a dense array, with an optional cast.

It is PTX, which the driver compiles by itself. So it needs no toolkit and no array library, runs in
any context, and does not flush subnormal numbers to zero as CuPy's kernels do.
"""

import math
import struct
from typing import NamedTuple

MAX_AXES = 66  # NumPy's 64, and two more that split an element into words.
_PARAMETERS = struct.Struct(f"{4 + 2 * MAX_AXES}q")


class Gather(NamedTuple):
    """Words are named as NumPy names dtypes: "u1" to "u8", "i1" to "i8", "f4", "f8" or "V16"."""

    axes: tuple[tuple[int, int], ...]  # The source's lengths and byte strides, outermost first.
    load: str
    store: str

    @property
    def size(self) -> int:
        return math.prod(length for length, _ in self.axes)

    def parameters(self, dst: int, src: int) -> bytes:
        axes = [number for axis in reversed(self.axes) for number in axis]
        unused = [0] * (2 * MAX_AXES - len(axes))
        return _PARAMETERS.pack(dst, src, self.size, len(self.axes), *axes, *unused)


_SOURCE = """
.version 6.0
.target sm_50
.address_size 64

.visible .entry gather(.param .align 8 .b8 job[{parameter_bytes}])
{{
    .reg .b32 block, blocks, thread, threads;
    .reg .b64 dst, src, size, axes, first, index, step, rest, left, axis;
    .reg .b64 length, stride, outer, position, from, to, word, high;
    .reg .f32 single;
    .reg .f64 double;
    .reg .pred done;

    ld.param.u64 dst, [job];
    ld.param.u64 src, [job+8];
    ld.param.u64 size, [job+16];
    ld.param.u64 axes, [job+24];
    mov.u64 first, job;
    mov.u32 block, %ctaid.x;
    mov.u32 blocks, %nctaid.x;
    mov.u32 thread, %tid.x;
    mov.u32 threads, %ntid.x;
    cvt.u64.u32 index, thread;
    mad.wide.u32 index, block, threads, index;
    mul.wide.u32 step, blocks, threads;
NEXT_WORD:
    setp.ge.u64 done, index, size;
    @done ret;
    mov.u64 from, src;
    mov.u64 rest, index;
    mov.u64 left, axes;
    mov.u64 axis, first;
NEXT_AXIS:
    ld.param.u64 length, [axis+32];
    ld.param.u64 stride, [axis+40];
    sub.u64 left, left, 1;
    setp.eq.u64 done, left, 0;
    @done bra OUTERMOST;
    div.u64 outer, rest, length;
    mul.lo.u64 position, outer, length;
    sub.u64 position, rest, position;
    mad.lo.s64 from, position, stride, from;
    mov.u64 rest, outer;
    add.u64 axis, axis, 16;
    bra NEXT_AXIS;
OUTERMOST:
    mad.lo.s64 from, rest, stride, from;
    mad.lo.u64 to, index, {stored_bytes}, dst;
    {move}
    add.u64 index, index, step;
    bra NEXT_WORD;
}}
"""


def _ptx_type(word: str) -> str:
    return word[0].replace("i", "s") + str(8 * int(word[1:]))


def _move(load: str, store: str) -> str:
    if load == "V16":
        return "ld.global.v2.u64 {word, high}, [from]; st.global.v2.u64 [to], {word, high};"
    registers = {"f4": "single", "f8": "double"}
    source, target = registers.get(load, "word"), registers.get(store, "word")
    cast = ""  # Between integers, the load extends and the store truncates.
    if source != target:
        wide = load if load in registers else load[0] + "8"
        rounding = "" if load == "f4" else ".rn"
        cast = f"cvt{rounding}.{_ptx_type(store)}.{_ptx_type(wide)} {target}, {source};"
    return (
        f"ld.global.{_ptx_type(load)} {source}, [from]; {cast} "
        f"st.global.{_ptx_type(store)} [to], {target};"
    )


def ptx(load: str, store: str) -> bytes:
    """The source of the kernel `gather` for these words, with its final NUL."""
    fields = {"parameter_bytes": _PARAMETERS.size, "stored_bytes": store[1:]}
    return _SOURCE.format(move=_move(load, store), **fields).encode() + b"\0"
