//! Softmax at the ends of what the language allows: any finite scale, score and sink.

use attnc_ir::Scalar;

use crate::harness::Case;

const DIM: usize = 64;

/// Checks prefill and split decode, after `prepare` has replaced some of the random inputs.
fn check(options: &str, prepare: impl Fn(&mut Case)) {
    let source = format!(
        "program p(in q: f16[1, 1, M, {DIM}], in k: f16[1, 1, N, {DIM}], in v: f16[1, 1, N, {DIM}],
                   in given: f32[1], out o: f16[1, 1, M, {DIM}], out lse: f32[1, 1, M]) {{
            (o, lse) = attention(q, k, v, {options});
        }}"
    );
    for (seed, queries) in [(0, 2), (1, 70)] {
        let mut case = Case::new(&source, &[("M", queries), ("N", 520)], seed);
        prepare(&mut case);
        case.check();
    }
}

fn fill(case: &mut Case, name: &str, value: impl Fn(usize) -> f32) {
    case.tensor(name).fill(|index| Scalar::Float(value(index)));
}

#[test]
fn a_scale_that_is_not_positive_keeps_the_mask() {
    for scale in [-0.5, 0.0, 1e-40] {
        check("mask = causal, scale = given[0]", |case| {
            fill(case, "given", |_| scale)
        });
    }
}

#[test]
fn the_largest_scale_overflows_no_factor() {
    for scale in ["3e38", "given[0]"] {
        for score in ["s", "0.01 * tanh(s / 0.01)"] {
            check(&format!("scale = {scale}, score = |s| {score}"), |case| {
                fill(case, "q", |_| 0.0);
                fill(case, "given", |_| 3e38);
            });
        }
    }
}

#[test]
fn logits_that_rise_or_fall_all_the_way_below_zero() {
    for scale in [1.0, 1024.0] {
        for ramp in [|key| key - 600.0, |key: f32| -80.0 - key] {
            check("mask = causal, scale = given[0]", |case| {
                fill(case, "q", |_| 1.0);
                fill(case, "k", |index| ramp((index / DIM) as f32) / 256.0);
                fill(case, "given", |_| scale);
            });
        }
    }
}

#[test]
fn scores_and_sinks_at_the_ends_of_f32() {
    let options = [
        "score = |s, i, j| if j % 3 == 0 || i < 9 { -3.4028234e38 } else { s }",
        "score = |_, _, j| if j == 200 { 3.4028234e38 } else { -3.4028234e38 }",
        "score = |s, i, j| if j < 300 || i == 0 { -inf } else { s }, sink = |_| -inf",
        "mask = |i, j| j < pos(i) && i > 0, sink = |_| -3.4028234e38",
        "sink = |_| 3e38",
    ];
    options
        .into_iter()
        .for_each(|options| check(options, |_| ()));
}
