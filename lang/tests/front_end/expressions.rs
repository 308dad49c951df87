//! What expressions mean, both when they are constant and when they are not.

use crate::support::{refused, run};

/// `Z` is the integer 0: once a constant, and once a parameter.
#[track_caller]
fn assert_gives(cases: &[(&str, f64)]) {
    for &(expr, wanted) in cases {
        for (item, parameter) in [("const Z = 0;", "unused"), ("", "Z")] {
            let head = format!("program p(in {parameter}: i32, out o: f32[1])");
            let source = format!("{item} {head} {{ o = |_| ({expr}) as f32; }}");
            assert_eq!(run(&source, &[], &[&[0.0]]), [wanted], "{source}");
        }
    }
}

#[test]
fn precedence_is_rusts() {
    assert_gives(&[
        ("Z + 2 + 3 * 4", 14.0),
        ("Z + 10 - 4 - 3", 3.0),
        ("(Z + 100) / 10 % 4 * 3", 6.0),
        ("Z + 1 << 2 + 1", 8.0),
        ("Z + 6 & 1 << 1", 2.0),
        ("Z + 1 | 6 ^ 3 & 2", 5.0),
        ("Z + 5 & 1 == 1", 1.0),
        ("Z == 0 || Z == 1 && false", 1.0),
        ("!(Z == 0) == false", 1.0),
        ("-(Z + 2.5) as i32 * 2", -4.0),
        ("(Z + 1) as f32 / 2", 0.5),
        (
            "1 + if Z > 0 { 1 } else if Z >= 0 { 2 } else { 3 } * 2",
            5.0,
        ),
        (
            "{ let t = Z + 2; let t = t * t; t + { let t = 1; t } + t }",
            9.0,
        ),
    ]);
}

#[test]
fn integers_round_down_and_wrap() {
    assert_gives(&[
        ("(Z - 7) / 2", -4.0),
        ("(Z - 7) % 2", 1.0),
        ("(Z + 7) % -2", -1.0),
        ("(Z + 3000000000) * 4 / 1000000000", 12.0),
        ("Z + 9223372036854775807 + 1 == -9223372036854775808", 1.0),
        ("(Z - 9223372036854775807 - 1) / -1 < 0", 1.0),
        ("Z - 8 >> 1", -4.0),
        ("Z + 1 << 64", 0.0),
        ("Z + 8 << -1", 0.0),
        ("Z - 8 >> 64", -1.0),
        ("Z + 8 >> -1", 0.0),
        ("!Z", -1.0),
        ("Z + 0xff + 0b11 + 0o7 + 1_000", 1265.0),
    ]);
}

#[test]
fn only_a_constant_zero_divisor_is_an_error() {
    let source =
        "program p(in z: i32, out o: i32[2]) { o = |i| if i == 0 { 7 / z } else { 7 % z }; }";
    assert_eq!(run(source, &[], &[&[0.0]]), [0.0, 7.0]);
    let error = refused(&source.replace("% z", "% (2 - 2)"));
    assert_eq!(error.message, "an integer is divided by zero");
    assert_gives(&[
        ("if Z == 0 { 1 } else { 8 / Z }", 1.0),
        ("Z != 0 && 8 / Z > 0", 0.0),
        ("1.0 / Z", f64::INFINITY),
    ]);
}

#[test]
fn floats_and_casts() {
    assert_gives(&[
        ("(Z + 7) / 2.0", 3.5),
        ("(Z - 7.5) % 2", 0.5),
        ("Z + 16777216.0 + 1.0", 16777216.0),
        ("Z + 1e2 + 2.5E-1 + 1. + .5", 101.75),
        ("if Z == 0 { 1 } else { 0.5 }", 1.0),
        ("(Z - 2.9) as i32", -2.0),
        ("(Z + 1e20) as i32 == 2147483647", 1.0),
        ("(Z - inf) as i32 == -2147483648", 1.0),
        ("(Z + (1 << 40)) as i32 == 2147483647", 1.0),
        ("(Z * inf) as i32", 0.0),
        ("(Z == 0) as i32 + (Z == 1) as i32", 1.0),
    ]);
}

#[test]
fn functions() {
    assert_gives(&[
        ("abs(Z - 3) / 2", 1.0),
        ("min(Z, -1.5) + max(Z, 2)", 0.5),
        ("min(Z * inf, 1.0) + max(2.0, Z * inf)", 3.0),
        ("clamp(Z + 9, 1, 4) + clamp(Z, 0.5, 4)", 4.5),
        ("exp(Z) + exp2(Z + 3) + log(Z + 1) + log2(Z + 4)", 11.0),
        ("sqrt(Z + 9) + rsqrt(Z + 4) + pow(Z + 2, 3)", 11.5),
        ("tanh(Z + 1e30) + sigmoid(Z) + sigmoid(Z - inf)", 1.5),
        ("sin(Z) + cos(Z) + floor(Z - 0.5) + ceil(Z + 0.5)", 1.0),
        ("sum(Z + 4, |a| sum(a, |b| a * b))", 11.0),
        ("maxof(Z + 3, |a| -abs(a - 1.25))", -0.25),
        ("sum(Z - 1, |_| 1.0)", 0.0),
        ("maxof(Z, |a| a) == -9223372036854775808", 1.0),
        ("maxof(Z, |_| 1.0)", f64::NEG_INFINITY),
        ("[[1, 2], [3, 4.5]][Z + 1, 1]", 4.5),
    ]);
}

#[test]
fn a_reduction_passed_to_a_function_keeps_its_own_counter() {
    let source = "fn weigh(x) = sum(3, |d| d * x);
        program p(out o: i32[1]) {
            let outer = sum(4, |d| d);
            o = |_| weigh(outer) + sum(2, |e| weigh(sum(3, |d| d + e)));
        }";
    assert_eq!(run(source, &[], &[]), [45.0]);
}

#[test]
fn a_read_out_of_range_gives_zero() {
    let source = "program p(in x: f32[2, 2], out o: f32[4]) {
        o = |i| x[0, i - 1] + [10, 20][i] + 100 * lower(3)[i, 0] as i32;
    }";
    let wanted = [110.0, 121.0, 102.0, 0.0];
    assert_eq!(run(source, &[], &[&[1.0, 2.0, 3.0, 4.0]]), wanted);
}
