"""What an inference engine calls: lengths, packed batches, paged caches, decode."""

import numpy as np
from reference import (
    Case,
    batched,
    case,
    causal,
    i32,
    normal,
    packed,
    rng,
    rope,
    rope_table,
    simple,
    unpack,
    unpage,
    wide,
)
from tensorfile import rounded


@case
def right_padded_batch_with_nan_padding():
    q_len, kv_len = i32([70, 3, 0, 90]), i32([130, 1, 50, 0])

    def edit(q, k, v):
        for b in range(4):
            q[b, :, q_len[b] :] = k[b, :, kv_len[b] :] = v[b, :, kv_len[b] :] = np.nan

    return simple(
        "f16",
        (4, 2, 1, 90, 200, 64),
        "mask = causal, q_len = ql, kv_len = kl",
        extra={"ql": q_len, "kl": kv_len},
        edit=edit,
        mask=causal,
        q_len=q_len,
        kv_len=kv_len,
    )


@case
def lengths_are_clamped():
    q_len, kv_len, sinks = i32([2, 99, -1]), i32([-3, 1000, 9]), normal("f32", 2)
    return simple(
        "f16",
        (3, 2, 1, 4, 70, 64),
        "mask = causal, q_len = ql, kv_len = kl, sink = |h| sinks[h]",
        extra={"ql": q_len, "kl": kv_len, "sinks": sinks},
        mask=causal,
        q_len=q_len,
        kv_len=kv_len,
        sink=sinks,
    )


@case
def long_decode_counts_the_sink_once():
    sinks, kv_len = normal("f32", 8) + 8, i32([6000, 1, 0])
    return simple(
        "f16",
        (3, 8, 1, 1, 6000, 64),
        "sink = |h| sinks[h], kv_len = kl",
        extra={"sinks": sinks, "kl": kv_len},
        sink=sinks,
        kv_len=kv_len,
    )


case(
    lambda: simple(
        "f16",
        (1, 4, 1, 1, 2000, 128),
        "mask = |b, h, i, j| j / 500 == h",
        mask=lambda x: x.j // 500 == x.h,
    ),
    "decode_with_a_mask_per_head",
)
case(lambda: simple("bf16", (1, 2, 1, 40, 150, 512), "mask = causal", mask=causal), "head_dim_512")
case(lambda: simple("f16", (66000, 1, 1, 1, 2, 16)), "batch_above_the_grid_limit")


@case
def packed_with_empty_sequences_and_a_tail():
    source = """
program packed(in q: f16[T, 6, 64], in k: f16[U, 2, 64], in v: f16[U, 2, 64], in cq: u32[B + 1], in ck: u32[B + 1],
               out o: f16[T, 6, 64], out lse: f32[T, 6]) {
    (o, lse) = attention(q, k, v, q_offsets = cq, kv_offsets = ck, mask = causal);
}
"""
    cq, ck = (
        np.cumsum([0, 0, 140, 1, 0, 7, 5], dtype=np.uint32),
        np.cumsum([0, 0, 140, 77, 30, 0, 3], dtype=np.uint32),
    )
    q, k, v = normal("f16", 160, 6, 64), normal("f16", 260, 2, 64), normal("f16", 260, 2, 64)
    q[153:] = k[250:] = v[250:] = k[217:247] = v[217:247] = np.nan
    o, lse = packed(q, cq, unpack(k, v, ck), mask=causal)
    return Case(source, {"q": q, "k": k, "v": v, "cq": cq, "ck": ck}, {"o": o, "lse": lse})


@case
def offsets_are_clamped():
    source = """
program packed(in q: f16[T, 2, 64], in k: f16[U, 2, 64], in v: f16[U, 2, 64], in cq: i32[B + 1], in ck: i32[B + 1],
               out o: f16[T, 2, 64], out lse: f32[T, 2]) {
    (o, lse) = attention(q, k, v, q_offsets = cq, kv_offsets = ck, mask = causal);
}
"""
    cq, ck = i32([3, 10, 14, 9000]), i32([-5, 60, 40, 9000])
    q, k, v = normal("f16", 20, 2, 64), normal("f16", 100, 2, 64), normal("f16", 100, 2, 64)
    o, lse = packed(q, cq, unpack(k, v, np.clip(ck, 0, 100)), mask=causal)
    return Case(source, {"q": q, "k": k, "v": v, "cq": cq, "ck": ck}, {"o": o, "lse": lse})


@case
def packed_queries_on_dense_keys():
    source = """
program cross(in q: f16[T, 2, 64], in k: f16[B, N, 1, 64], in v: f16[B, N, 1, 64], in cq: i32[B + 1], out o: f16[T, 2, 64]) {
    o = attention(q, k, v, layout = bshd, q_offsets = cq, mask = |b, h, i, j| j < 30 * b + q_len);
}
"""
    q, k, v, cq = (
        normal("f16", 50, 2, 64),
        normal("f16", 2, 90, 1, 64),
        normal("f16", 2, 90, 1, 64),
        i32([0, 9, 50]),
    )
    o, _ = packed(
        q, cq, [(k[b], v[b], None) for b in range(2)], mask=lambda x: x.j < 30 * x.b + x.q_len
    )
    return Case(source, {"q": q, "k": k, "v": v, "cq": cq}, {"o": o})


def pools(dtype: str, lengths, slots: int, heads: int, dim: int):
    """Shuffled pages; every unused slot, and all of page 0, is NaN. Unused table entries are -1."""
    counts = [-(-n // slots) for n in lengths]
    free = iter(rng.permutation(sum(counts)) + 1)
    table = i32(
        [[next(free) if p < count else -1 for p in range(max(counts) + 1)] for count in counts]
    )
    k, v = (rounded(np.full((sum(counts) + 1, slots, heads, dim), np.nan), dtype) for _ in "kv")
    for row, n in zip(table, lengths):
        j = np.arange(n)
        for pool in (k, v):
            pool[row[j // slots], j % slots] = normal(dtype, n, heads, dim)
    return k, v, table


def paged(
    slots: int,
    queries,
    lengths,
    dtype="f16",
    cache="",
    edit=None,
    options="mask = causal",
    **meaning,
) -> Case:
    cache = cache or dtype
    source = f"""
program paged(in q: {dtype}[T, 8, 128], in k: {cache}[G, {slots}, 2, 128], in v: {cache}[G, {slots}, 2, 128],
              in cu: i32[B + 1], in len: i32[B], in table: i32[B, W], out o: {dtype}[T, 8, 128], out lse: f32[T, 8]) {{
    (o, lse) = attention(q, k, v, layout = bshd, q_offsets = cu, pages = table, kv_len = len, {options});
}}
"""
    (k, v, table), cu, lengths = (
        pools(cache, lengths, slots, 2, 128),
        i32(np.cumsum([0, *queries])),
        i32(lengths),
    )
    if edit:
        edit(table, lengths)
    q = normal(dtype, cu[-1], 8, 128)
    o, lse = packed(q, cu, unpage(k, v, table, lengths), **({"mask": causal} | meaning))
    return Case(
        source,
        {"q": q, "k": k, "v": v, "cu": cu, "len": lengths, "table": table},
        {"o": o, "lse": lse},
        dtype,
    )


for slots in (1, 16, 24, 256):
    case(
        lambda slots=slots: paged(slots, [1, 70, 0, 4, 1], [333, 150, 20, 17, 0]),
        f"mixed_step_page_size_{slots}",
    )
for dtype in ("bf16", "f32"):
    case(lambda dtype=dtype: paged(16, [1, 1, 1], [700, 31, 129], dtype), f"paged_decode_{dtype}")
for dtype in ("bf16", "f16"):
    case(lambda dtype=dtype: paged(16, [1, 40], [500, 90], dtype, "f8e4m3"), f"fp8_cache_{dtype}")


@case
def absent_pages_and_overlong_lengths():
    def edit(table, lengths):
        table[0, 0], table[0, 2], lengths[1] = -1, 9999, 5000

    return paged(
        16,
        [1, 2],
        [64, 32],
        edit=edit,
        options="score = |s, b, h, i, j| s + 0.05 * (b + 1) * (j - pos(i))",
        mask=None,
        score=lambda x: x.s + 0.05 * (x.b + 1) * (x.j - x.pos),
    )


@case
def llama_step():
    source = """
fn rope(x, cs, p, t, h, d) = x[t, h, d] * cs[p, d % 32] + (if d < 32 { -x[t, h, d + 32] } else { x[t, h, d - 32] }) * cs[p, 32 + d % 32];

program llama_step(in qkv: f16[T, 8, 64], in position: i32[T], in cs: f32[L, 64], in slot: i64[T], in cu: i32[B + 1],
                   in len: i32[B], in table: i32[B, W], inout pool: f16[G, 2, 16, 2, 64], out o: f16[T, 4, 64]) {
    let q: f16[T, 4, 64] = |t, h, d| rope(qkv, cs, position[t], t, h, d);
    let k: f16[T, 2, 64] = |t, h, d| rope(qkv, cs, position[t], t, 4 + h, d);
    view v: f16[T, 2, 64] = |t, h, d| qkv[t, 6 + h, d];
    view keys: f16[G, 16, 2, 64] = |g, s, h, d| pool[g, 0, s, h, d];
    view values: f16[G, 16, 2, 64] = |g, s, h, d| pool[g, 1, s, h, d];
    scatter(keys, k, to = |t, h, d| [slot[t] / 16, slot[t] % 16, h, d]);
    scatter(values, v, to = |t, h, d| [slot[t] / 16, slot[t] % 16, h, d]);
    o = attention(q, keys, values, layout = bshd, q_offsets = cu, pages = table, kv_len = len, mask = causal);
}
"""
    cu, lengths, cs, qkv = (
        i32([0, 1, 31]),
        i32([100, 45]),
        rope_table(128, 64),
        normal("f16", 33, 8, 64),
    )
    k, v, table = pools("f16", lengths, 16, 2, 64)
    before = np.stack([k, v], 1)
    position, owner = i32([99, *range(15, 45), 0, 0]), [0] + [1] * 30
    slot = np.array(
        [table[b, p // 16] * 16 + p % 16 for b, p in zip(owner, position)] + [-1, -1], np.int64
    )
    rotated = rounded(rope(qkv[:, :6], position, cs), "f16")
    k[slot[:31] // 16, slot[:31] % 16], v[slot[:31] // 16, slot[:31] % 16] = (
        rotated[:31, 4:],
        qkv[:31, 6:],
    )
    o, _ = packed(rotated[:, :4], cu, unpage(k, v, table, lengths), mask=causal)
    inputs = {
        "qkv": qkv,
        "position": position,
        "cs": cs,
        "slot": slot,
        "cu": cu,
        "len": lengths,
        "table": table,
        "pool": before,
    }
    return Case(source, inputs, {"o": o, "pool": wide(np.stack([k, v], 1))})


@case
def mla_absorbed_decode():
    source = """
program mla(in q: bf16[B, 16, 1, 576], in kv: bf16[G, 1, 64, 576], in table: i32[B, W], in len: i32[B], out o: bf16[B, 16, 1, 512]) {
    view v: bf16[G, 1, 64, 512] = |g, h, s, d| kv[g, h, s, d];
    o = attention(q, kv, v, pages = table, kv_len = len, scale = rsqrt(192.0));
}
"""
    lengths, q = i32([200, 65]), normal("bf16", 2, 16, 1, 576)
    kv, _, table = pools("bf16", lengths, 64, 1, 576)
    o, _ = packed(q[:, :, 0], range(3), unpage(kv, kv[..., :512], table, lengths), scale=192**-0.5)
    return Case(
        source,
        {"q": q, "kv": kv.swapaxes(1, 2), "table": table, "len": lengths},
        {"o": o[:, :, None]},
        "bf16",
    )


@case
def speculative_tree_in_packed_bits():
    parents = [-1, 0, 0, 1, 1, 2, 5]
    bits = np.zeros(7, np.uint32)
    for node, parent in enumerate(parents):
        bits[node] = 1 << node | (bits[parent] if parent >= 0 else 0)
    return simple(
        "f16",
        (1, 4, 1, 7, 300, 64),
        "mask = |i, j| { let c = j - pos(0); c < 0 || (bits[i] >> max(c, 0)) & 1 == 1 }",
        extra={"bits": bits},
        mask=lambda x: (
            (x.j < 293) | (bits[x.i].astype(np.int64) >> np.maximum(x.j - 293, 0) & 1 == 1)
        ),
    )


@case
def dense_queries_on_packed_keys():
    source = """
program cross(in q: f16[B, 2, M, 64], in k: f16[U, 2, 64], in v: f16[U, 2, 64], in ck: i64[B + 1], out o: f16[B, 2, M, 64]) {
    o = attention(q, k, v, kv_offsets = ck);
}
"""
    q, k, v, ck = (
        normal("f16", 2, 2, 20, 64),
        normal("f16", 200, 2, 64),
        normal("f16", 200, 2, 64),
        np.array([0, 133, 200], np.int64),
    )
    o = [
        batched(q[b : b + 1], *(t[ck[b] : ck[b + 1]].swapaxes(0, 1)[None] for t in (k, v)))[0]
        for b in range(2)
    ]
    return Case(source, {"q": q, "k": k, "v": v, "ck": ck}, {"o": np.concatenate(o)})
