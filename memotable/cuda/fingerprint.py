"""The kernel that finds writes to device memory: a 64-bit fingerprint of each cell of a range.

Each word is mixed with its address by a bijection, and the results are added. So a change to one
word always shows, and any other change is missed by accident once in 2**64 times. A fingerprint
says nothing about the same bytes at another address. Like the gather, the kernel is PTX.
"""

import struct

from memotable.sizes import KiB

CELL_BYTES = 64 * KiB  # One block of threads reads one cell.
FINGERPRINT_BYTES = 8
THREADS = 1024
PARAMETERS = struct.Struct("3Q")  # These are the results' address, and the range's start and size.


def _add_mixed(word: str, salt: str) -> str:
    fold = f"shr.u64 part, {word}, 32; xor.b64 {word}, {word}, part;"
    multiply = f"mul.lo.u64 {word}, {word}, 0xD6E8FEB86659FD93;"
    mix = f"{fold} {multiply} {fold} {multiply} {fold}"
    return f"add.u64 {word}, {word}, {salt}; {mix} add.u64 sum, sum, {word};"


def _add_byte(start: str, stop: str, label: str) -> str:
    return f"""
    add.u64 at, {start}, thread;
    setp.ge.u64 done, at, {stop};
    @done bra {label};
    ld.global.u8 first, [at];
    mul.lo.u64 salt, at, {_SALT};
    {_add_mixed("first", "salt")}
{label}:"""


_SALT = "0x9E3779B97F4A7C15"
_SUM_OVER_WARP = "".join(
    f"""
    mov.b64 {{lower, upper}}, sum;
    shfl.sync.bfly.b32 lower, lower, {distance}, 31, -1;
    shfl.sync.bfly.b32 upper, upper, {distance}, 31, -1;
    mov.b64 part, {{lower, upper}};
    add.u64 sum, sum, part;"""
    for distance in (16, 8, 4, 2, 1)
)

_SOURCE = f"""
.version 6.0
.target sm_50
.address_size 64

.visible .entry fingerprint(.param .align 8 .b8 job[{PARAMETERS.size}])
{{
    .shared .align 8 .b64 sums[{THREADS // 32}];
    .reg .b32 lower, upper;
    .reg .b64 out, cell, thread, start, stop, low, high, at, first, second, salt, part, sum;
    .reg .pred done;

    // The cell is `start` to `stop`, and its aligned middle is `low` to `high`.
    ld.param.u64 out, [job];
    ld.param.u64 start, [job+8];
    ld.param.u64 stop, [job+16];
    mov.u32 lower, %ctaid.x;
    cvt.u64.u32 cell, lower;
    mov.u32 lower, %tid.x;
    cvt.u64.u32 thread, lower;
    add.u64 stop, start, stop;
    mad.lo.u64 start, cell, {CELL_BYTES}, start;
    add.u64 part, start, {CELL_BYTES};
    min.u64 stop, stop, part;
    add.u64 low, start, 15;
    and.b64 low, low, -16;
    min.u64 low, low, stop;
    and.b64 high, stop, -16;
    max.u64 high, high, low;
    mov.u64 sum, 0;

    mad.lo.u64 at, thread, 16, low;
NEXT_PAIR:
    setp.ge.u64 done, at, high;
    @done bra EDGES;
    ld.global.v2.u64 {{first, second}}, [at];
    mul.lo.u64 salt, at, {_SALT};
    {_add_mixed("first", "salt")}
    add.u64 salt, salt, {_SALT};
    {_add_mixed("second", "salt")}
    add.u64 at, at, {16 * THREADS};
    bra NEXT_PAIR;
EDGES:
    {_add_byte("start", "low", "HEAD_DONE")}
    {_add_byte("high", "stop", "TAIL_DONE")}

    // Each warp's first thread stores the warp's sum, and the first warp adds those up.
    {_SUM_OVER_WARP}
    mov.u64 low, sums;
    shr.u64 part, thread, 5;
    mad.lo.u64 at, part, 8, low;
    and.b64 part, thread, 31;
    setp.ne.u64 done, part, 0;
    @!done st.shared.u64 [at], sum;
    bar.sync 0;
    setp.ge.u64 done, thread, 32;
    @done ret;
    mov.u64 sum, 0;
    mad.lo.u64 at, thread, 8, low;
    setp.ge.u64 done, thread, {THREADS // 32};
    @!done ld.shared.u64 sum, [at];
    {_SUM_OVER_WARP}
    setp.ne.u64 done, thread, 0;
    @done ret;
    mad.lo.u64 out, cell, {FINGERPRINT_BYTES}, out;
    st.global.u64 [out], sum;
    ret;
}}
"""


def ptx() -> bytes:
    """The source of the kernel `fingerprint`, with its final NUL."""
    return _SOURCE.encode() + b"\0"
