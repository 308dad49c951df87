//! Operands that are computed, selected keys, weights, `scores` and `topk`, against the reference.

use attnc_ir::Scalar;
use attnc_runtime::Options;

use crate::Case;

/// Each form has its own path: stored codes of each type, codes in blocks with gaps, nibbles,
/// a gather, and what is none of these. `@` stands for the first three indices.
const ELEMENTS: [&str; 15] = [
    "signed[@, d] * steps[@, d / 32]",
    "steps[@, 0] * e4m3[@, d]",
    "e5m2[@, d] * steps[0, 0, 0, 1]",
    "blocks[@, d / 32, d % 32 + 2] * steps[@, d / 32]",
    "signed[a, 4 - b, c, d] * steps[@, 2]",
    "if b % 3 != 1 { signed[@, d] * steps[@, d / 64] } else { 0.0 }",
    "(((bytes[@, d / 2] >> d % 2 * 4) & 15) - 8) * steps[@, d / 32]",
    "levels[bytes[@, d % 16 + d / 32 * 16] >> d / 16 % 2 * 4 & 15] * exp2(bytes[@, d / 32] % 3 - 2)",
    "(bytes[@, d] - 120) * steps[@, d / 32]",
    "FP4[bytes[@, d % 16 + d / 32 * 16] >> d / 16 % 2 * 4 & 15] * exp2(bytes[@, d / 32] % 3 - 3)",
    "FP4[bytes[a, b - 1, c, d / 2] >> 4 - d % 2 * 4 & 15] * steps[@, 0]",
    "signed[@, d] * steps[@, d % 3]",
    "plain[a, (b + 5) % 7, c, d + 3]",
    "e4m3[a, b + 1, c, d]",
    "if d < 8 { plain[@, d] } else { plain[@, d ^ 1] * 0.5 }",
];

/// Two heads on pages of 12 keys, or in a dense cache of 150.
fn with_operands(ty: &str, depth: usize, queries: usize, paged: bool, elements: [&str; 2]) -> Case {
    let (leading, pages) = if paged {
        ("26, 12, 2", "pages = table,")
    } else {
        ("2, 150, 2", "")
    };
    let [k, v] = elements.map(|element| element.replace('@', "a, b, c"));
    let rows = format!("2, {queries}, 4, {depth}");
    let source = format!(
        "const FP4 = [0.5, 0.0, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.25, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0];
        program p(in x: f32[{rows}], in signed: i8[{leading}, {depth}], in bytes: u8[{leading}, {depth}],
            in e4m3: f8e4m3[{leading}, {depth}], in e5m2: f8e5m2[{leading}, {depth}],
            in blocks: i8[{leading}, 9, 34], in steps: f16[{leading}, 9], in levels: f32[15],
            in plain: {ty}[{leading}, {depth} + 3], in len: i32[2], in table: i32[2, 13], out o: {ty}[{rows}]) {{
            view q: {ty}[{rows}] = |b, i, h, d| x[b, i, h, d] * 0.25;
            view k: {ty}[{leading}, {depth}] = |a, b, c, d| {k};
            view v: {ty}[{leading}, {depth}] = |a, b, c, d| {v};
            o = attention(q, k, v, layout = bshd, {pages} kv_len = len, mask = causal);
        }}"
    );
    let mut case = Case::new(&source, 3);
    case.set("len", &[150, 41]);
    let page = |n: usize| if n == 4 { -1 } else { 25 - n as i64 };
    case.tensor("table").fill(|n| Scalar::Int(page(n)));
    for name in ["signed", "blocks"] {
        let code = |n: usize| (n * 37 % 256) as i64 - 128;
        case.tensor(name).fill(|n| Scalar::Int(code(n)));
    }
    let byte = |n: usize| (n * 101 % 251) as i64;
    case.tensor("bytes").fill(|n| Scalar::Int(byte(n)));
    let step = |n: usize| (1 + n % 7) as f32 / 256.0;
    case.tensor("steps").fill(|n| Scalar::Float(step(n)));
    case
}

#[test]
fn every_form_of_operand_matches_the_reference() {
    for (number, &key) in ELEMENTS.iter().enumerate() {
        let value = ELEMENTS[(number + 1) % ELEMENTS.len()];
        let ty = ["f16", "f32", "bf16"][number % 3];
        with_operands(ty, 64, 1, true, [key, value]).check();
        with_operands(ty, 40, 11, number % 2 == 0, [key, key]).check();
        with_operands(ty, [72, 288, 5, 96][number % 4], 2, false, [value, key]).check();
    }
}

/// The decode kernel scales these as it reads them, but leaves a tile with a huge step to a copy.
#[test]
fn signed_bytes_match_the_reference_whatever_their_steps() {
    let types = [
        ("f16", "f16"),
        ("bf16", "bf16"),
        ("f32", "f16"),
        ("f16", "f32"),
    ];
    let shapes = [(1, 128), (2, 32), (3, 96), (5, 160), (4, 256)];
    for ((ty, step_ty), (group, depth)) in types
        .into_iter()
        .flat_map(|own| shapes.map(|shape| (own, shape)))
    {
        let chunks = depth / 32;
        let source = format!(
            "program p(in q: {ty}[1, {group}, 1, {depth}], in codes: i8[1, 1, 301, {chunks}, 34],
                in steps: {step_ty}[1, 1, 301, {chunks}], out o: {ty}[1, {group}, 1, {depth}]) {{
                view kv: {ty}[1, 1, 301, {depth}] = |b, h, j, d| codes[b, h, j, d / 32, d % 32 + 2] * steps[b, h, j, d / 32];
                o = attention(q, kv, kv);
            }}"
        );
        let mut case = Case::new(&source, 0);
        let huge_chunk = 200 * chunks;
        let code = |n: usize| {
            if n / 34 == huge_chunk {
                0
            } else {
                (n * 37 % 256) as i64 - 128
            }
        };
        case.tensor("codes").fill(|n| Scalar::Int(code(n)));
        let huge = if step_ty == "f16" { 60000.0 } else { 1e38 };
        let step = |n: usize| {
            if n == huge_chunk {
                huge
            } else {
                (1 + n % 7) as f32 / 300.0
            }
        };
        case.tensor("steps").fill(|n| Scalar::Float(step(n)));
        case.check();
    }
}

#[test]
fn selected_keys_match_the_reference() {
    for (heads, size) in [(1, 1), (3, 7), (20, 16)] {
        let source = format!(
            "program p(in q: f16[2, {heads}, 5, 24], in k: f16[2, 1, 300, 24], in len: i32[2],
                       in picked: i32[2, 1, 5, 21], out o: f16[2, {heads}, 5, 24]) {{
                o = attention(q, k, k, select = picked, select_size = {size}, kv_len = len, mask = causal);
            }}"
        );
        let mut case = Case::new(&source, 0);
        case.set("len", &[300, 77]);
        let entry = |n: usize| (n * 5 % 47) as i64 - 2;
        case.tensor("picked").fill(|n| Scalar::Int(entry(n)));
        case.check();
    }
}

#[test]
fn only_the_weights_of_seen_keys_count() {
    for (ty, queries) in [("f32", 1), ("f32", 40), ("bf16", 40)] {
        for softmax in [true, false] {
            let rows = format!("{ty}[2, 2, {queries}, 16]");
            let source = format!(
                "program p(in q: {rows}, in k: {ty}[2, 1, 200, 16], in gain: f32[200], out o: {rows}) {{
                    o = attention(q, k, k, softmax = {softmax}, mask = |i, j| j % 5 != 2 && j < 190,
                        weight = |b, h, i, j| gain[j] * random(b, h, i, j));
                }}"
            );
            let mut case = Case::new(&source, 0);
            let gain = |j| {
                if j % 5 == 2 || j >= 190 {
                    f32::NAN
                } else {
                    0.5
                }
            };
            case.tensor("gain").fill(|j| Scalar::Float(gain(j)));
            case.check();
        }
    }
}

/// Skipped tiles, the ends of split keys, spare columns and rows of no sequence are all written.
#[test]
fn scores_fill_every_column() {
    for (queries, columns) in [(1, 700), (2, 333), (45, 700), (45, 129)] {
        for (result, mask) in [
            ("s[t, h, j]", "causal"),
            (
                "exp(s[t, h, j] - q[t, h, 0]) + j % 3",
                "|i, j| j / 130 % 2 == 1",
            ),
        ] {
            let rows = format!("2 * {queries} + 1, 2");
            let source = format!(
                "program p(in q: f32[{rows}, 12], in k: f32[2, 650, 2, 12], in starts: i32[3], in len: i32[2],
                           out o: f32[{rows}, {columns}]) {{
                    let s: f32[{rows}, {columns}] =
                        scores(q, k, layout = bshd, q_offsets = starts, kv_len = len, mask = {mask});
                    o = |t, h, j| {result};
                }}"
            );
            let mut case = Case::new(&source, 0);
            case.set("starts", &[0, queries, 2 * queries]);
            case.set("len", &[643, 0]);
            case.options = Options::new().splits(3);
            case.check();
        }
    }
}

#[test]
fn topk_breaks_ties_by_position_however_the_row_is_ordered() {
    for (ty, length, count) in [
        ("f32", 3000, 100),
        ("bf16", 3000, 1),
        ("f16", 37, 16),
        ("f32", 5, 9),
    ] {
        let source = format!(
            "program p(in x: {ty}[5, {length}], out a: i32[5, {count}], out b: i64[5, {count}]) {{
                a = topk(x);
                b = topk(x);
            }}"
        );
        let mut case = Case::new(&source, 0);
        let unpicked = [f32::NAN, f32::NEG_INFINITY, 0.0, -0.0];
        let element = |row, n: usize| match row {
            0 => (n / 3) as f32,
            1 => -(n as f32),
            2 => unpicked[n % 4],
            3 => (n * 7919 % 1013) as f32 - 500.0,
            _ => f32::INFINITY,
        };
        case.tensor("x")
            .fill(|n| Scalar::Float(element(n / length, n % length)));
        case.check();
    }
}
