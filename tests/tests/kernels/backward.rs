//! The backward kernels: every kind of tile, both walks, and the sums into what closures read.

use attnc_compiler::{Compiler, Target};
use attnc_ir::Scalar;
use attnc_testbench::Arguments;

use crate::harness::Case;

const ALL: &str = "wrt = [q, k, v]";
const DETERMINISTIC: &str = "wrt = [q, k, v], deterministic = true";
const SIZES: [(&str, i64); 3] = [("B", 1), ("M", 37), ("N", 70)];

/// Two query heads for each of two key heads.
fn dense(
    ty: &str,
    [dim, value_dim]: [usize; 2],
    inputs: &str,
    options: &str,
    wanted: &str,
) -> String {
    format!(
        "program forward(in q: {ty}[B, 4, M, {dim}], in k: {ty}[B, 2, N, {dim}], in v: {ty}[B, 2, N, {value_dim}],
                         {inputs} out o: {ty}[B, 4, M, {value_dim}], out lse: f32[B, 4, M]) {{
            (o, lse) = attention(q, k, v, {options});
        }}
        program backward = grad(forward, of = [o], {wanted});"
    )
}

#[test]
fn head_dimensions_from_1_to_256() {
    let cases = [
        (Target::Sm80, "f16", [1, 7], ALL),
        (Target::Sm80, "bf16", [192, 128], ALL),
        (Target::Sm80, "f16", [200, 256], DETERMINISTIC),
        (Target::Sm80, "f32", [21, 40], DETERMINISTIC),
        (Target::Sm80, "f32", [256, 250], ALL),
        (Target::Sm80a, "f16", [256, 256], ALL),
        (Target::Sm80a, "f16", [104, 128], ALL),
        (Target::Sm86, "bf16", [48, 64], ALL),
        (Target::Sm90a, "f32", [128, 96], ALL),
    ];
    for (seed, (target, ty, dims, wanted)) in (0..).zip(cases) {
        let source = dense(ty, dims, "", "mask = causal", wanted);
        Case::compiled_by(&[Compiler::new().target(target)], &source, &SIZES, seed).check();
    }
}

#[test]
fn only_the_products_that_are_needed_are_computed() {
    let flops = |wanted| {
        let source = dense("f16", [64; 2], "", "scale = -0.2", wanted);
        let sizes = [("B", 1), ("M", 128), ("N", 128)];
        let case = Case::compiled_by(&[Compiler::new().target(Target::Sm80)], &source, &sizes, 0);
        case.check();
        case.simulate(0).1.totals.tensor_flops
    };
    let one_product = 2 * 4 * 128 * 128 * 64;
    let wanted = ["wrt = [v]", "wrt = [q]", "wrt = [k]", ALL, DETERMINISTIC];
    assert_eq!(
        wanted.map(flops),
        [2, 3, 3, 5, 7].map(|products| products * one_product)
    );
}

#[test]
fn a_deterministic_gradient_does_not_depend_on_the_order_of_the_blocks() {
    let source = dense("f32", [16; 2], "", "", DETERMINISTIC);
    let case = Case::new(&source, &[("B", 1), ("M", 20), ("N", 400)], 0);
    for module in 0..2 {
        assert!(!case.ptx(module).contains("red.global.add"));
        let [first, second] = [0, 2].map(|seed| case.simulate_seeded(module, seed).0);
        for (first, second) in first.tensors.iter().zip(&second.tensors) {
            assert!(first.bytes() == second.bytes(), "{}", first.name);
        }
    }
}

#[test]
fn each_head_of_a_group_may_have_a_mask_of_its_own() {
    let mask = "mask = |b, h, i, j| window(i, j, 9 * h, 0) || (h == 1 && j % 50 == 0)";
    let source = dense("f16", [64; 2], "", mask, ALL);
    Case::new(&source, &[("B", 1), ("M", 100), ("N", 170)], 0).check();
}

/// The terms meet in every way: all, by query, by key, by distance, by score, and not at all.
#[test]
fn sums_reach_whatever_a_closure_reads_along_either_side() {
    let inputs = "in gain: f32[4], in rows: f32[M], in columns: f32[N], in table: f32[9], in bias: f32[M, N],";
    let options = "mask = causal, weight = |i, j| rows[i] * columns[j],
        score = |s, b, h, i, j| s * gain[h] + table[min(pos(i) - j, 10)] + bias[i, j]";
    for (seed, operand) in (0..).zip(["q", "k"]) {
        let wanted = format!("wrt = [{operand}, gain, rows, columns, table, bias]");
        Case::new(
            &dense("f16", [16; 2], inputs, options, &wanted),
            &SIZES,
            seed,
        )
        .check();
    }
}

/// Every logit is about -128, so a key of zeros would weigh `exp(128)`.
#[test]
fn the_padding_of_a_tile_cannot_overflow() {
    let mut case = Case::new(
        &dense("f16", [64; 2], "", "scale = 2.0", "wrt = [q, v]"),
        &SIZES,
        0,
    );
    case.tensor("q").fill(|_| Scalar::Float(1.0));
    case.tensor("k")
        .fill(|index| Scalar::Float(if index % 65 == 0 { -0.5 } else { -1.0 }));
    case.run_forward();
    case.check();
}

#[test]
fn a_row_that_a_run_time_fill_hides_whole_weighs_its_keys_evenly() {
    let score = "score = |s, i, j| if j < i { s } else { fill[0] }";
    let source = dense("f16", [16; 2], "in fill: f32[1],", score, ALL);
    let mut case = Case::new(&source, &[("B", 1), ("M", 7), ("N", 5)], 0);
    for fill in [-1e5, -1e6, -3e7, -1e8, -1e9, f32::MIN] {
        case.tensor("fill").fill(|_| Scalar::Float(fill));
        case.run_forward();
        case.check();
    }
}

/// The logits keep a little of the scores, so only the sum of the row's probabilities is certain. Near
/// -1e9 an f32 moves in steps of 64, which the larger scale's scores take.
#[test]
fn the_probabilities_of_a_row_that_an_added_fill_hides_whole_sum_to_1() {
    for (scale, fills) in [(0.25, &[1e5, 1e6, 1e7, 1e8, 1e9][..]), (64.0, &[1e9, 1e10])] {
        let options = format!("scale = {scale:?}, score = |s, b, h, i, j| s - fill[h, j]");
        let source = dense("f32", [16; 2], "in fill: f32[4, N],", &options, ALL);
        let mut case = Case::new(&source, &[("B", 1), ("M", 1), ("N", 40)], 0);
        case.tensor("d_o").fill(|_| Scalar::Float(1.0));
        for &fill in fills {
            case.tensor("fill").fill(|_| Scalar::Float(fill));
            case.run_forward();
            for (backend, outputs) in case.run() {
                let sum: f32 = floats(&outputs, "d_v").iter().sum();
                let share = sum / (4.0 * 16.0);
                assert!((share - 1.0).abs() < 1e-4, "{backend}, {fill}: {share}");
            }
        }
    }
}

#[test]
fn a_block_that_a_list_repeats_counts_twice_as_it_does_forwards() {
    for softmax in [true, false] {
        let source = format!(
            "program forward(in q: f32[1, 2, 1, 16], in k: f32[1, 1, 8, 16], in v: f32[1, 1, 8, 16], in gain: f32[2],
                             in list: i32[1, 1, 1, 3], out o: f32[1, 2, 1, 16]) {{
                o = attention(q, k, v, softmax = {softmax}, weight = |b, h, i, j| gain[h], select = list, select_size = 4);
            }}
            program backward = grad(forward, of = [o], wrt = [q, gain]);"
        );
        let mut case = Case::new(&source, &[], 0);
        case.set("list", &[1, 0, 1]);
        case.run_forward();
        case.check();
    }
}

#[test]
fn a_block_that_a_list_repeats_counts_once_among_scores() {
    let source = "
        program forward(in q: f32[1, 2, 1, 16], in k: f32[1, 1, 8, 16], in list: i32[1, 1, 1, 2], out s: f32[1, 2, 1, 8]) {
            s = scores(q, k, select = list, select_size = 4);
        }
        program backward = grad(forward, of = [s], wrt = [q]);";
    let mut case = Case::new(source, &[], 0);
    case.set("list", &[1, 1]);
    case.run_forward();
    case.check();
}

fn floats(arguments: &Arguments, name: &str) -> Vec<f32> {
    let tensor = arguments
        .tensors
        .iter()
        .find(|own| own.name == name)
        .unwrap();
    (0..tensor.count())
        .map(|index| tensor.get(index).float())
        .collect()
}

/// With so many sequences, blocks draw their items from a counter.
#[test]
fn many_packed_sequences_share_a_few_blocks() {
    for (seed, wanted) in (0..).zip([ALL, DETERMINISTIC]) {
        let source = format!(
            "program forward(in q: f16[T, 2, 16], in k: f16[U, 1, 16], in v: f16[U, 1, 16], in cq: i32[B + 1],
                             in ck: i32[B + 1], out o: f16[T, 2, 16], out lse: f32[T, 2]) {{
                (o, lse) = attention(q, k, v, q_offsets = cq, kv_offsets = ck, mask = causal);
            }}
            program backward = grad(forward, of = [o], {wanted});"
        );
        let mut case = Case::new(&source, &[("B", 66), ("T", 200), ("U", 400)], seed);
        case.multiprocessors = 3;
        case.check();
    }
}

#[test]
fn the_gradient_of_a_lookup_adds_where_positions_meet() {
    let source = "
        program forward(in table: f32[R, 12], in at: i32[N], out o: f32[N, 12]) {
            o = |n, d| table[at[n], d];
        }
        program backward = grad(forward, of = [o], wrt = [table]);";
    let mut case = Case::new(source, &[("R", 5), ("N", 8)], 0);
    case.set("at", &[3, 3, -1, 0, 5, 3, 4, 0]);
    assert!(case.ptx(0).contains("red.global.add"));
    case.run_forward();
    case.check();
}
