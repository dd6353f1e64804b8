"""Reads a compiled kernel's TritonGPU IR, to check that its loop overlaps copies with arithmetic."""

import re

from surefoot.engine.selfcheck.checks import expect

_DOT = re.compile(r"\b(tt\.dot|ttng\.warp_group_dot|ttng\.tc_gen5_mma) ")  # Ampere's, Hopper's and Blackwell's
_TILE_COPY = re.compile(r"ttg\.async_copy_global_to_local %[\w#]+, (%\w+) .*: tensor<\d+x\d+x!tt\.ptr")
_WAIT = re.compile(r"ttg\.async_wait .*num = (\d+)")


def _loop_with_dots(ttgir: str) -> str:
    """The body of the innermost loop that has a dot. The IR is printed with a region indented further than its op."""
    loops = re.finditer(r"^(?=( +)[^\n]*\bscf\.for [^\n]*\n((?:\1 [^\n]*\n)+))", ttgir, re.MULTILINE)
    bodies = [loop[2] for loop in loops if _DOT.search(loop[2])]
    expect(bodies, "a loop with a dot")
    return min(bodies, key=len)


def _num_buffers(loop: str, destination: str) -> int:
    """How many tiles the allocation has, of which `destination` is one."""
    view = re.search(rf"{destination} = ttg\.memdesc_index .*: !ttg\.memdesc<(\d+)x\d+x\d+x", loop)
    return int(view[1]) if view else 1


def check_pipelined(ttgir: str) -> int:
    """Checks that attention's later tiles are on their way during each dot, and returns the fewest buffers of any."""
    loop = _loop_with_dots(ttgir)
    expect(not re.search(r"\btt\.load ", loop), "no blocking load in the loop, such as one of the block table")
    buffers = [_num_buffers(loop, destination) for destination in _TILE_COPY.findall(loop)]
    expect(len(buffers) == 2, f"asynchronous copies of the keys and of the values, not {len(buffers)} in all")
    expect(min(buffers) >= 2, "at least two buffers each for the keys and the values")
    _check_copies_stay_in_flight(loop)
    return min(buffers)


def check_dequantizes_in_registers(ttgir: str) -> None:
    """Checks that the packed GEMM's later tiles are on their way, and that no weight goes back to shared memory."""
    loop = _loop_with_dots(ttgir)
    expect(not re.search(r"\btt\.load ", loop), "no blocking load in the loop, such as one of the scales")
    expect(not re.search(r"ttg\.(local_alloc|local_store|convert_layout) ", loop), "weights to stay in registers")
    _check_copies_stay_in_flight(loop)


def _check_copies_stay_in_flight(loop: str) -> None:
    """A wait lets its `num` newest groups of copies stay in flight. If that is at least one iteration's groups, then
    the next tile is still being copied when the dots run."""
    groups = loop.count("ttg.async_commit_group")
    in_flight = min(map(int, _WAIT.findall(loop)), default=0)
    expect(in_flight >= groups, f"an iteration's {groups} copies to stay in flight past each wait, not {in_flight}")
