//! Both kernels against the reference.

use attnc_ir::Scalar;
use attnc_runtime::Options;
use attnc_runtime::cpu::instruction_sets;
use fastrand::Rng;

use crate::{Case, same_bits};

pub const MASKS: [&str; 8] = [
    "|i, j| true",
    "causal",
    "|i, j| window(i, j, 37, 2)",
    "|i, j| causal(i, j) && doc[pos(i)] / 64 == doc[j] / 64",
    "|b, h, i, j| keep[h % 4, (i + b) / 16 % 8, j / 32 % 8]",
    "|i, j| j < 3 || window(i, j, 20, 0)",
    "|b, h, i, j| (i + j + h) % 7 == 0",
    "|i, j| j / 100 % 3 == 2",
];
const SCORES: [&str; 5] = [
    "|s| s",
    "|s| s",
    "|s| 5.0 * tanh(s / 5.0)",
    "|s, b, h, i, j| s + bias[h % 4, i % 9, j % 50] + 0.01 * (j - pos(i))",
    "|s, i, j| if (i + j) % 3 == 0 { -inf } else { s }",
];

pub fn pick<T: Copy>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())]
}

/// Any pairing, types, depths and closures, with three sequences.
fn any_attention(seed: u64) -> Case {
    let rng = &mut Rng::with_seed(seed);
    let ty = pick(rng, &["f32", "f16", "bf16", "bf16"]);
    let cache = if ty != "f32" && rng.u8(..4) == 0 {
        "f8e4m3"
    } else {
        ty
    };
    let (dim, value_dim) = pick(
        rng,
        &[(16, 16), (64, 64), (1, 3), (17, 31), (40, 8), (48, 80)],
    );
    let (heads, kv_heads) = pick(rng, &[(1, 1), (2, 2), (2, 1), (6, 2), (4, 1), (7, 1)]);
    let (queries, keys) = pick(
        rng,
        &[
            (1, 1100),
            (1, 130),
            (2, 700),
            (5, 1030),
            (90, 150),
            (33, 65),
        ],
    );
    let page = pick(rng, &[1, 3, 16, 200]);
    let width = usize::div_ceil(keys, page);
    let (q, q_count, q_option) = match seed % 2 {
        0 => (format!("3, {queries}"), 3, "q_len"),
        _ => (format!("{}", 3 * queries), 4, "q_offsets"),
    };
    let (kv, kv_count, kv_option) = match seed / 2 % 3 {
        0 => (format!("3, {keys}"), 3, "kv_len"),
        1 => (format!("{}", 2 * keys), 4, "kv_offsets"),
        _ => (format!("{}, {page}", 3 * width), 3, "pages = table, kv_len"),
    };
    let (mask, score) = (pick(rng, &MASKS), pick(rng, &SCORES));
    let sink = pick(rng, &["", "", ", sink = |h| bias[0, 0, h]"]);
    let source = format!(
        "program p(in q: {ty}[{q}, {heads}, {dim}], in k: {cache}[{kv}, {kv_heads}, {dim}],
            in v: {cache}[{kv}, {kv_heads}, {value_dim}], in qs: i32[{q_count}], in ks: i64[{kv_count}],
            in table: i32[3, {width}], in doc: u8[{keys}], in keep: bool[4, 8, 8], in bias: f16[4, 9, 50],
            out o: {ty}[{q}, {heads}, {value_dim}], out lse: f32[{q}, {heads}]) {{
            (o, lse) = attention(q, k, v, layout = bshd, {q_option} = qs, {kv_option} = ks,
                mask = {mask}, score = {score}{sink});
        }}"
    );
    let mut case = Case::new(&source, seed);
    case.tensor("doc")
        .fill(|j| Scalar::Int((j * 256 / keys) as i64));
    if seed / 2 % 3 == 2 {
        let absent = rng.usize(..3 * width);
        let entry = |n: usize| {
            if n == absent {
                -1
            } else {
                (3 * width - 1 - n) as i64
            }
        };
        case.tensor("table").fill(|n| Scalar::Int(entry(n)));
    }
    case.options = Options::new().splits(pick(rng, &[0, 0, 1, 3]));
    case
}

#[test]
fn any_attention_matches_the_reference() {
    (0..120).for_each(|seed| any_attention(seed).check());
}

pub fn dense(ty: &str, q: &str, kv: &str, options: &str) -> Case {
    let source = format!(
        "program p(in q: {ty}[{q}], in k: {ty}[{kv}], in v: {ty}[{kv}], in len: i32[2], out o: {ty}[{q}]) {{
            o = attention(q, k, v, {options});
        }}"
    );
    Case::new(&source, 1)
}

#[test]
fn long_blocks_and_the_largest_depth_match_the_reference() {
    dense("f32", "2, 3, 200, 8", "2, 1, 210, 8", "mask = causal").check();
    dense("bf16", "2, 20, 1, 576", "2, 1, 1030, 576", "kv_len = len").check();
    dense("f16", "2, 2, 1, 576", "2, 1, 140, 576", "kv_len = len").check();
}

/// Half of a strip skips the keys outside its rows' ranges, and all keys if it has no rows.
#[test]
fn halves_of_strips_with_their_own_keys_match_the_reference() {
    for (ty, queries) in [("f32", 76), ("bf16", 112), ("f16", 137)] {
        for mask in [
            "causal",
            "|i, j| window(i, j, 9, 0)",
            "|i, j| j >= 3 * i - 100 && j < 2 * i",
            "|i, j| j < 140 - i",
            "|i, j| j < i / 16 % 2 * 99",
            "|i, j| j >= i / 16 % 2 * 600",
        ] {
            let q = format!("2, 1, {queries}, 18");
            dense(ty, &q, "2, 1, 151, 18", &format!("mask = {mask}")).check();
        }
    }
}

/// Dense f32 tiles are read in place, unless a length or a depth is odd.
#[test]
fn masks_that_empty_a_tiles_ends_match_the_reference() {
    for (keys, depth) in [(192, 32), (131, 32), (192, 7)] {
        for mask in [
            "j % 64 == 37",
            "j % 64 > 20 && j % 64 < 41",
            "(i + j) % 90 < 3",
        ] {
            let (q, kv) = (
                format!("2, 1, 70, {depth}"),
                format!("2, 1, {keys}, {depth}"),
            );
            dense("f32", &q, &kv, &format!("mask = |i, j| {mask}")).check();
        }
    }
}

/// Each count of rows has its own blocks, and each count of vectors its own last loops.
#[test]
fn every_block_of_the_decoding_kernel_matches_the_reference() {
    for (ty, rows) in ["bf16", "f32"]
        .into_iter()
        .flat_map(|ty| [1, 2, 7].map(|n| (ty, n)))
    {
        for depth in [8, 24, 43, 48, 56, 112] {
            let (q, kv) = (
                format!("2, {rows}, 1, {depth}"),
                format!("2, 1, 141, {depth}"),
            );
            dense(ty, &q, &kv, "kv_len = len").check();
        }
    }
}

#[test]
fn scores_that_are_their_own_weights_match_the_reference() {
    for (ty, queries) in [("f32", 1), ("f32", 70), ("bf16", 3), ("bf16", 40)] {
        for closures in [
            "mask = causal, score = |s| sigmoid(s - log(kv_len))",
            "mask = |i, j| j / 100 % 3 == 2, score = |s| s / 64.0",
            "score = |s, i, j| if (i + j) % 3 == 0 { -inf } else { s * sigmoid(s) / 64.0 }",
        ] {
            let q = format!("2, 2, {queries}, 24");
            let options = format!("softmax = false, kv_len = len, {closures}");
            let mut case = dense(ty, &q, "2, 1, 2300, 24", &options);
            case.set("len", &[2300, 37]);
            case.check();
        }
    }
}

#[test]
fn extreme_logits_stay_finite() {
    for q in ["2, 1, 1, 16", "2, 1, 40, 16"] {
        for options in [
            "scale = -1e5",
            "score = |s| -3.4028235e38",
            "sink = |h| 3e38",
        ] {
            dense("f32", q, "2, 1, 1200, 16", options).check();
        }
    }
}

#[test]
fn unused_slots_and_masked_keys_change_no_bit() {
    for (ty, queries) in [("f32", 1), ("f32", 21), ("bf16", 1), ("bf16", 21)] {
        let q = format!("2, 2, {queries}, 16");
        let mut case = dense(
            ty,
            &q,
            "2, 1, 200, 16",
            "kv_len = len, mask = |i, j| j % 5 != 1",
        );
        case.set("len", &[131, 7]);
        let clean = instruction_sets()
            .into_iter()
            .map(|level| case.run(level, 1));
        let clean: Vec<_> = clean.collect();
        for name in ["k", "v"] {
            let old = case.tensor(name).clone();
            case.tensor(name).fill(|n| {
                let (b, j) = (n / 16 / 200, n / 16 % 200);
                match (j >= [131, 7][b], j % 5 == 1) {
                    (false, false) => old.get(n),
                    // Any weight above zero would show this.
                    (false, true) if name == "v" => Scalar::Float(3e38),
                    _ => Scalar::Float(f32::NAN),
                }
            });
        }
        for (level, clean) in instruction_sets().into_iter().zip(clean) {
            assert!(same_bits(&case.run(level, 1), &clean), "{}", level);
        }
    }
}

/// Such a value may spoil its sequence, but always the same rows of it.
#[test]
fn an_infinite_masked_value_gives_the_same_bits_for_any_number_of_workers() {
    for mask in [
        "causal",
        "|i, j| causal(i, j) && (i + j) % 40 > 36 || j == 97",
    ] {
        for key in [33, 64, 96] {
            let mut case = dense(
                "f32",
                "2, 1, 96, 1",
                "2, 1, 97, 1",
                &format!("mask = {mask}"),
            );
            let value = |n| if n == key { f32::INFINITY } else { 1.0 };
            case.tensor("v").fill(|n| Scalar::Float(value(n)));
            case.run_everywhere(|_, outputs| {
                let o = outputs.outputs().next().unwrap();
                assert!((96..192).all(|n| o.get(n).float().is_finite()));
            });
        }
    }
}

#[test]
fn the_budget_leaves_out_what_only_a_gpu_needs() {
    let mut case = dense("f16", "2, 8, 1, 64", "2, 8, 64, 64", "kv_len = len");
    let parameters = case
        .arguments
        .tensors
        .iter()
        .map(|t| t.bytes().len() as u64);
    let budget = parameters.sum();
    case.options = Options::new()
        .splits(256)
        .max_memory(budget)
        .max_buffer(budget);
    case.check();
}

#[test]
fn a_fixed_split_makes_a_sequence_independent_of_its_batch() {
    let source = |batch| {
        format!(
            "program p(in q: f32[{batch}, 4, 1, 8], in k: f32[{batch}, 2, 2000, 8], out o: f32[{batch}, 4, 1, 8]) {{
                o = attention(q, k, k);
            }}"
        )
    };
    let (mut alone, mut batch) = (Case::new(&source(1), 0), Case::new(&source(40), 0));
    for name in ["q", "k"] {
        alone.tensor(name).fill(|n| batch.tensor(name).get(n));
    }
    let [alone, batch] = [alone, batch].map(|mut case| {
        case.options = Options::new().splits(4);
        case.run(instruction_sets()[0], 2)
            .outputs()
            .next()
            .unwrap()
            .clone()
    });
    assert!(batch.bytes().starts_with(alone.bytes()));
}

#[test]
fn any_metadata_gives_the_same_bits_for_any_number_of_workers() {
    for seed in 0..36 {
        let (mut case, mut rng) = (any_attention(seed), Rng::with_seed(seed));
        for name in ["qs", "ks", "table"] {
            case.tensor(name).fill(|_| {
                let options = [
                    rng.i64(-3..9),
                    rng.i64(0..300),
                    rng.i64(0..3000),
                    rng.i64(..),
                ];
                Scalar::Int(pick(&mut rng, &options))
            });
        }
        case.run_everywhere(|_, outputs| {
            let o = outputs.outputs().next().unwrap();
            assert!((0..o.count()).all(|n| o.get(n).float().is_finite()));
        });
    }
}

#[test]
fn views_an_epilogue_and_a_merge_match_the_reference() {
    let source = "program p(in qkv: f16[70, 6, 300], in gate: f32[70, 4], in at: i32[3],
                            out o: f16[70, 4, 300], out m: f32[70, 4, 24]) {
        view q: f16[70, 4, 24] = |t, h, d| qkv[t, h, 8 + d];
        view k: f16[70, 1, 24] = |t, h, d| qkv[t, 4 + h, d];
        view v: f16[70, 1, 300] = |t, h, d| qkv[t, 5 + h, d];
        let x = attention(q, k, v, q_offsets = at, kv_offsets = at, mask = causal);
        o = |t, h, d| x[t, h, d] * sigmoid(gate[t, h]) + 0.001 * d;
        let (a, a_lse) = attention(q, k, k, q_offsets = at, kv_offsets = at, mask = |i, j| j < 9);
        let (b, b_lse) = attention(q, k, k, q_offsets = at, kv_offsets = at, mask = |i, j| j >= 9);
        let (c, c_lse) = merge(a, a_lse, b, b_lse);
        m = |t, h, d| c[t, h, d];
    }";
    let mut case = Case::new(source, 0);
    case.set("at", &[3, 4, 66]);
    case.check();
}
