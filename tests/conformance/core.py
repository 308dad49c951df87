"""One dense attention: shapes, types, masks, scores, numerics and the commonest mistakes."""

from dataclasses import replace

import numpy as np
from reference import (
    Case,
    batched,
    case,
    causal,
    fill,
    i32,
    normal,
    read,
    refused,
    rng,
    simple,
    wide,
)

for t in ("f16", "bf16", "f32"):
    case(lambda t=t: simple(t, (2, 2, 2, 200, 333, 64)), f"dense_{t}")
    case(
        lambda t=t: simple(t, (1, 4, 2, 257, 257, 128), "mask = causal", mask=causal), f"causal_{t}"
    )
for m, n in ((1, 1), (1, 300), (15, 17), (64, 64), (65, 129), (127, 63), (129, 640)):
    case(
        lambda m=m, n=n: simple("f16", (1, 2, 1, m, n, 64), "mask = causal", mask=causal),
        f"lengths_{m}_{n}",
    )
for d, dv in ((1, 8), (16, 16), (31, 31), (72, 72), (80, 80), (96, 96), (192, 128), (256, 256)):
    case(lambda d=d, dv=dv: simple("f16", (1, 2, 2, 70, 150, d), dv=dv), f"head_dim_{d}_{dv}")
for h, hk in ((3, 1), (14, 2), (71, 1)):
    case(
        lambda h=h, hk=hk: simple("f16", (2, h, hk, 3, 70, 64), "mask = causal", mask=causal),
        f"heads_{h}_{hk}",
    )
for name, shape in (
    ("batch", (0, 2, 2, 5, 5, 64)),
    ("queries", (1, 2, 2, 0, 5, 64)),
    ("keys", (1, 2, 2, 5, 0, 64)),
):
    case(lambda shape=shape: simple("f16", shape, "mask = causal", mask=causal), f"no_{name}")

SHAPE = (2, 2, 1, 150, 390, 64)
MASKS = {
    "window": ("|i, j| window(i, j, 100, 0)", lambda x: (x.pos - 100 <= x.j) & causal(x)),
    "window_both_sides": (
        "|i, j| window(i, j, 2, 70)",
        lambda x: (x.pos - 2 <= x.j) & (x.j <= x.pos + 70),
    ),
    "window_and_first_keys": (
        "|i, j| causal(i, j) && (j < 4 || pos(i) - j < 32)",
        lambda x: causal(x) & ((x.j < 4) | (x.pos - x.j < 32)),
    ),
    "chunks": (
        "|i, j| causal(i, j) && pos(i) / 96 == j / 96",
        lambda x: causal(x) & (x.pos // 96 == x.j // 96),
    ),
    "negative_remainder": ("|i, j| (j - pos(i)) % 3 == 1", lambda x: (x.j - x.pos) % 3 == 1),
    "negative_quotient": ("|i, j| (j - pos(i)) / 50 == -1", lambda x: (x.j - x.pos) // 50 == -1),
    "per_head": ("|b, h, i, j| j / 128 == h + b", lambda x: x.j // 128 == x.h + x.b),
    "empty_rows": ("|i, _| i % 7 == 0", lambda x: x.i % 7 == 0),
    "nothing": ("|i, j| false", lambda x: x.j < 0),
    "wide_integers": (
        "|i, j| (i * 3000000000 + j * 70000000) % 11 < 5",
        lambda x: (x.i * 3000000000 + x.j * 70000000) % 11 < 5,
    ),
}
for name, (text, mask) in MASKS.items():
    case(lambda text=text, mask=mask: simple("f16", SHAPE, f"mask = {text}", mask=mask), name)

SCORES = {
    "alibi": (
        "|s, b, h, i, j| s + exp2(-4.0 * (h + 1)) * (j - pos(i))",
        lambda x: x.s + 2.0 ** (-4.0 * (x.h + 1)) * (x.j - x.pos),
    ),
    "softcap_before_mask": ("|s| tanh(s)", lambda x: np.tanh(x.s)),
    "minus_infinity_removes": (
        "|s, i, j| if j % 2 == 0 || i == 3 { -inf } else { s }",
        lambda x: np.where((x.j % 2 == 0) | (x.i == 3), -np.inf, x.s),
    ),
}
for name, (text, score) in SCORES.items():
    case(
        lambda text=text, score=score: simple(
            "f16", SHAPE, f"mask = causal, score = {text}", mask=causal, score=score
        ),
        name,
    )
for name, scale in (("zero", 0.0), ("negative", -0.2)):
    case(
        lambda scale=scale: simple(
            "f16", SHAPE, f"mask = causal, scale = {scale}", mask=causal, scale=scale
        ),
        f"scale_{name}",
    )


@case
def gemma2():
    q, k, v = (
        normal("f16", 1, 8, 40, 256),
        normal("f16", 1, 4, 200, 256),
        normal("f16", 1, 4, 200, 256),
    )
    source = """
// Gemma 2: grouped heads, a sliding window, soft-capped scores.
type T = bf16;
const WINDOW = 4096;

program gemma2(in q: T[B, 8, M, 256], in k: T[B, 4, N, 256], in v: T[B, 4, N, 256], out o: T[B, 8, M, 256])
where B <= 16, M <= 8192, N <= 8192 {
    o = attention(q, k, v, mask = |i, j| window(i, j, WINDOW - 1, 0), score = |s| 50.0 * tanh(s / 50.0));
}
"""
    o, _ = batched(
        q,
        k,
        v,
        mask=lambda x: causal(x) & (x.pos - x.j < 64),
        score=lambda x: 50 * np.tanh(x.s / 50),
    )
    return Case(
        source, {"q": q, "k": k, "v": v}, {"o": o}, defines=("T=f16", "WINDOW=64"), warning=False
    )


@case
def layout_bshd_with_run_time_heads():
    q, k, v = normal("f16", 2, 70, 6, 64), normal("f16", 2, 90, 2, 64), normal("f16", 2, 90, 2, 64)
    source = """
program main(in q: f16[B, M, H, 64], in k: f16[B, N, HK, 64], in v: f16[B, N, HK, 64],
             out o: f32[B, M, H, 64], out lse: f32[B, M, H]) {
    (o, lse) = attention(q, k, v, layout = bshd, mask = causal);
}
"""
    o, lse = batched(*(t.swapaxes(1, 2) for t in (q, k, v)), mask=causal)
    return Case(
        source, {"q": q, "k": k, "v": v}, {"o": o.swapaxes(1, 2), "lse": lse.swapaxes(1, 2)}
    )


@case
def sinks_with_empty_rows():
    sinks = normal("f32", 4) + 2
    return simple(
        "f16",
        (1, 4, 2, 100, 80, 64),
        "mask = causal, sink = |h| sinks[h]",
        extra={"sinks": sinks},
        mask=causal,
        sink=sinks,
    )


@case
def documents():
    doc = np.sort(rng.integers(0, 5, (2, 400))).astype(np.int32)
    return simple(
        "f16",
        (2, 2, 2, 400, 400, 64),
        "mask = |b, h, i, j| causal(i, j) && same(doc, b, i, j)",
        "fn same(ids, b, i, j) = ids[b, i] == ids[b, j];",
        extra={"doc": doc},
        mask=lambda x: causal(x) & (doc[x.b][x.i] == doc[x.b][x.j]),
    )


@case
def run_time_scalars():
    extra = {"width": i32(45), "cap": np.array(2.0, np.float32)}
    return simple(
        "f16",
        SHAPE,
        "mask = |i, j| abs(pos(i) - j) < width, score = |s| cap * tanh(s / cap), scale = 0.1 * cap",
        extra=extra,
        mask=lambda x: abs(x.pos - x.j) < 45,
        score=lambda x: 2 * np.tanh(x.s / 2),
        scale=0.2,
    )


@case
def bias_with_odd_rows():
    bias = normal("f16", 2, 33, 43)
    return simple(
        "f16",
        (1, 2, 2, 33, 43, 64),
        "score = |s, b, h, i, j| s + bias[h, i, j]",
        extra={"bias": bias},
        score=lambda x: x.s + wide(bias),
    )


@case
def bias_read_out_of_range():
    rel = normal("f32", 9)
    return simple(
        "f16",
        (1, 1, 1, 40, 40, 64),
        "score = |s, i, j| s + rel[i - j + 4]",
        extra={"rel": rel},
        score=lambda x: x.s + read(rel, x.i - x.j + 4),
    )


@case
def mask_true_on_tile_padding():
    drop = rng.random(130) < 0.3
    return simple(
        "f16",
        (1, 1, 1, 5, 130, 64),
        "mask = |i, j| !drop[j]",
        extra={"drop": drop},
        mask=lambda x: ~drop[x.j],
    )


@case
def lowest_float_bias():
    bias = np.where(rng.random((4, 70)) < 0.5, np.finfo(np.float32).min, 0).astype(np.float32)
    bias[0] = np.finfo(np.float32).min
    return simple(
        "f16",
        (1, 1, 1, 4, 70, 64),
        "score = |s, i, j| s + bias[i, j]",
        extra={"bias": bias},
        score=lambda x: x.s + wide(bias),
    )


@case
def first_tiles_empty_and_scores_low():
    return simple(
        "f16",
        (1, 1, 1, 2, 400, 64),
        "mask = |i, j| i == 1 || (j >= 200 && j < 202), score = |s| s - 200.0",
        mask=lambda x: (x.i == 1) | ((x.j >= 200) & (x.j < 202)),
        score=lambda x: x.s - 200,
    )


@case
def maximum_keeps_rising():
    return simple(
        "f16",
        (1, 1, 1, 20, 700, 64),
        "score = |s, i, j| s + 0.25 * j * (i % 3 - 1)",
        score=lambda x: x.s + 0.25 * x.j * (x.i % 3 - 1),
    )


@case
def masked_key_is_nan():
    def edit(q, k, v):
        k[:, :, 7] = np.nan

    return simple(
        "f16", (1, 1, 1, 9, 20, 64), "mask = |i, j| j != 7", edit=edit, mask=lambda x: x.j != 7
    )


case(
    lambda: simple("f16", (1, 1, 1, 3, 65, 64), edit=fill(4, -8)),
    "padding_stays_out_of_the_maximum",
)
case(lambda: simple("f16", (1, 1, 1, 3, 5, 64), edit=fill(64, -64)), "very_low_scores")
case(lambda: simple("f16", (1, 1, 1, 3, 5, 64), edit=fill(300, 300)), "products_beyond_f16")
case(lambda: simple("f16", (1, 1, 1, 1, 4096, 64), edit=fill(0, 0, 60000)), "sums_beyond_f16")
case(
    lambda: simple(
        "f16",
        (1, 1, 1, 3, 5, 64),
        "score = |s| 50.0 * tanh(s / 50.0)",
        edit=fill(32, 32),
        score=lambda x: 50 * np.tanh(x.s / 50),
    ),
    "tanh_saturates",
)
case(lambda: simple("f32", (1, 1, 1, 3, 5, 64), edit=fill(0, 0, 1 + 2**-12)), "f32_is_not_tf32")


def valid() -> Case:
    return simple(
        "f16",
        (1, 4, 2, 8, 8, 64),
        "mask = |i, j| window(i, j, 3, 0)",
        mask=lambda x: causal(x) & (x.pos - x.j <= 3),
    )


@case
def saved_on_windows():
    clean = valid()
    return replace(
        clean,
        warning=False,
        source="\ufeff// Fenêtre glissante, 滑动窗口\r\n"
        + clean.source.replace("    ", "\t").replace("\n", "\r\n"),
    )


@case
def start_aligned_mask_warns():
    return replace(
        simple("f16", (1, 1, 1, 3, 9, 64), "mask = |i, j| j <= i", mask=lambda x: x.j <= x.i),
        warning=True,
    )


@case
def integer_quotient_warns():
    return replace(
        simple(
            "f16",
            (1, 2, 1, 3, 9, 64),
            "score = |s, b, h, i, j| s * exp2(-3 * h / 2)",
            score=lambda x: x.s * 2.0 ** (-3 * x.h // 2),
        ),
        warning=True,
    )


@case
def misspelt_constant_warns():
    c = valid()
    return replace(c, source="const BATCH = 1;\n" + c.source.replace("[B,", "[BATH,"), warning=True)


@case
def sizes_at_their_bounds_in_a_second_program():
    c = valid()
    other = c.source.replace("main", "other").replace("3, 0", "1, 0")
    return replace(
        c,
        source=other + c.source.replace(") {", ") where N <= 8, B <= 1 {"),
        flags=("--program", "main"),
        warning=False,
    )


@case
def names_do_not_leak_into_the_prelude():
    return simple(
        "f16",
        SHAPE,
        "mask = |i, j| causal(i, j) && j >= pos(i) && j < kv_len - q_len + 100",
        "fn pos(i) = i / 2;",
        extra={"kv_len": i32(7)},
        mask=lambda x: causal(x) & (x.j >= x.i // 2) & (x.j < x.kv_len - x.q_len + 100),
    )


@case
def every_function_in_a_score():
    text = "clamp(s, -1.0, 1.5) + log(1.0 + j) - log2(2.0 + i) + min(sqrt(j), 9.0) / 9.0 + exp(-0.01 * j) + floor(0.1 * (j % 25) + 0.05) - ceil(0.3 * b) + pow(1.01, j % 50)"
    return simple(
        "f32",
        SHAPE,
        f"score = |s, b, h, i, j| {text}",
        score=lambda x: (
            np.clip(x.s, -1, 1.5)
            + np.log(1 + x.j)
            - np.log2(2 + x.i)
            + np.minimum(np.sqrt(x.j), 9) / 9
            + np.exp(-0.01 * x.j)
            + x.j % 25 // 10
            - x.b
            + 1.01 ** (x.j % 50)
        ),
    )


@case
def unsigned_and_wide_tensors():
    extra = {
        "a": rng.integers(0, 256, 90, np.uint8),
        "c": rng.integers(0, 2**32, 90, np.uint32),
        "e": rng.integers(-(2**40), 2**40, 90),
    }
    return simple(
        "f16",
        (1, 1, 1, 5, 90, 64),
        "mask = |i, j| a[j] > 60 && c[j] > 1000000000 && e[j] < 500000000000",
        extra=extra,
        mask=lambda x: ((extra["a"] > 60) & (extra["c"] > 10**9) & (extra["e"] < 5 * 10**11))[x.j],
    )


@case
def sink_far_above_the_scores():
    sinks = np.array([200.0, -200.0], np.float32)
    c = simple(
        "f16", (1, 2, 1, 5, 70, 64), "sink = |h| sinks[h]", extra={"sinks": sinks}, sink=sinks
    )
    return replace(c, expected=c.expected | {"o": wide(c.expected["o"].astype(np.float32))})


@case
def large_scores_keep_their_digits():
    def edit(q, k, v):
        q *= 6
        k *= 6

    return simple(
        "f16",
        (1, 1, 1, 64, 200, 128),
        "score = |s| 50.0 * tanh(s / 50.0)",
        edit=edit,
        score=lambda x: 50 * np.tanh(x.s / 50),
    )


AT = r"(?=.*\.attn:\d+:\d+)"
case(lambda: refused(AT, valid(), "0));", "0);"), "refuses_unclosed_call")
case(
    lambda: refused(AT + r"(?=.*\bwindow\b)", valid(), "window(", "windw("),
    "refuses_misspelt_function_and_suggests",
)
case(
    lambda: refused(AT + r"(?=.*\bmask\b)", valid(), "mask =", "maks ="),
    "refuses_misspelt_option_and_suggests",
)
case(
    lambda: refused(AT + "(?=.*bool)", valid(), "window(i, j, 3, 0)", "i - j"),
    "refuses_integer_mask",
)
case(lambda: refused(AT + "(?=.*negative)", valid(), "3, 0", "-1, 0"), "refuses_negative_window")
case(
    lambda: refused(AT + "(?=.*zero)", valid(), "window(i, j, 3, 0)", "j / 0 == 1"),
    "refuses_division_by_zero",
)
case(
    lambda: refused(
        AT + "(?=.*recurs)",
        valid(),
        "program",
        "fn window(i, j, l, r) = window(i, j, l, r);\nprogram",
    ),
    "refuses_recursion",
)
case(
    lambda: refused(
        AT + "(?=.*head)", replace(valid(), source=valid().source.replace("[B, 2,", "[B, 3,"))
    ),
    "refuses_uneven_groups",
)
case(lambda: refused(AT + "(?=.*lse)", valid(), "(o, lse) =", "o ="), "refuses_unwritten_output")
case(
    lambda: refused(AT, valid(), "(o, lse) =", "o = attention(q, k, v);\n    (o, lse) ="),
    "refuses_second_assignment",
)
case(
    lambda: refused(AT, valid(), "(o, lse) =", "q = attention(q, k, v);\n    (o, lse) ="),
    "refuses_writing_an_input",
)
case(
    lambda: refused(AT, valid(), "window(i, j, 3, 0)", "q[0, 4, i, 0] > 0.0"),
    "refuses_constant_index_out_of_range",
)
case(lambda: replace(refused("WIDTH", valid()), defines=("WIDTH=3",)), "refuses_unknown_define")
case(lambda: refused(r"\bv\b", valid(), v=normal("f16", 1, 2, 9, 64)), "refuses_disagreeing_sizes")
case(
    lambda: refused(r"(?=.*\bk\b)(?=.*f16)", valid(), k=normal("f32", 1, 2, 8, 64)),
    "refuses_wrong_element_type",
)
case(lambda: refused(r"\bN\b", valid(), ") {", ") where N <= 4 {"), "refuses_broken_bound")
