//! The stated limits: within them a file is accepted, and past them it gets one clear error.

use attnc_lang::{Code, render_text};

use crate::diagnostics::snapshot;
use crate::support::{accepted, diagnostics, refused};

fn computing(items: &str, expr: &str) -> String {
    format!("{items}\nprogram p(in x: i32[N], out o: i32[N]) {{\n    o = |i| {expr};\n}}")
}

fn nested(open: &str, close: &str, depth: usize) -> String {
    computing(
        "",
        &format!("{}i{}", open.repeat(depth), close.repeat(depth)),
    )
}

fn numbered(count: usize, each: impl Fn(usize) -> String) -> String {
    (0..count).map(each).collect()
}

/// `f0` calls `f1` as `body` says, and so on.
fn layers(count: usize, body: &str) -> String {
    let layer = |n| {
        format!(
            "fn f{n}(x) = {};\n",
            body.replace('f', &format!("f{}", n + 1))
        )
    };
    computing(
        &format!("{}fn f{count}(x) = x;", numbered(count, layer)),
        "f0(i)",
    )
}

fn with_parameters(count: usize, shape: impl Fn(usize) -> String) -> String {
    let inputs = numbered(count, |n| format!("in x{n}: f32[{}],\n", shape(n)));
    format!("program p(\n{inputs}out o: f32[1]) {{ o = |_| 0; }}")
}

fn with_statements(count: usize, each: impl Fn(usize) -> String) -> String {
    format!("program p(inout x: f32[1]) {{\n{}}}", numbered(count, each))
}

fn views(count: usize) -> String {
    with_statements(count, |_| "view x: f32[1] = |i| x[i];\n".into())
}

fn programs(count: usize) -> String {
    numbered(count, |n| format!("program p{n}(inout x: f32[1]) {{}}\n"))
}

fn constant(expr: &str) -> String {
    computing(&format!("const C = {expr};"), "i")
}

#[test]
fn the_largest_files_are_accepted() {
    for source in [
        nested("(", ")", 98),
        nested("x[", "]", 98),
        nested("if i > 0 { ", " } else { 0 }", 97),
        nested("sum(2, |_| ", ")", 8),
        computing("", &format!("i{}", " + i".repeat(199))),
        computing("", &format!("(i > 0{}) as i32", " && i > 1".repeat(5000))),
        layers(120, "f(x)"),
        layers(15, "f(x) + f(x)"),
        computing(&format!("const {} = 1;", "A".repeat(255)), "i"),
        computing(&format!("const T = [{}];", "-1, ".repeat(200_000)), "T[i]"),
        with_parameters(255, |n| format!("N{n}")),
        with_statements(4096, |_| "x = x;\n".into()),
        views(16),
        programs(4096),
    ] {
        accepted(&source);
    }
}

#[test]
fn larger_ones_get_one_error() {
    let chain = |n| format!("const C{n} = C{};\n", n + 1);
    let wide = |n| {
        format!(
            "let a = x[0] + {n} + x[0] * {n}.5{};\n",
            " + 1.0".repeat(30)
        )
    };
    let doubling = |n| format!("const T{} = [{}];\n", n + 1, format!("T{n}, ").repeat(400));
    let tables = format!(
        "const T0 = [{}];\n{}",
        "0, ".repeat(400),
        numbered(2, doubling)
    );
    let cases = [
        ("source", " ".repeat((16 << 20) + 1)),
        (
            "name",
            computing(&format!("const {} = 1;", "A".repeat(256)), "i"),
        ),
        ("tokens", ",".repeat(4_000_001)),
        ("parentheses", nested("(", ")", 100_000)),
        ("signs", nested("-", "", 100_000)),
        ("blocks", nested("{", "}", 100_000)),
        ("lists", nested("[", "]", 100_000)),
        ("closures", nested("|i| ", "", 100_000)),
        ("casts", nested("", " as i32", 100_000)),
        ("indices", nested("", "[0]", 100_000)),
        (
            "all precedences",
            nested("i || i && i == i | i ^ i & i << i + i * (", ")", 100),
        ),
        ("reductions", nested("sum(2, |_| ", ")", 9)),
        ("sum", nested("", " + i", 100_000)),
        (
            "arms",
            computing("", &("if i > 0 { 1 } else ".repeat(10_000) + "{ 0 }")),
        ),
        ("calls", layers(1000, "f(x)")),
        (
            "constants",
            computing(&(numbered(1000, chain) + "const C1000 = 1;"), "i"),
        ),
        ("inlining", layers(40, "f(x) + f(x)")),
        ("operations", with_statements(4000, wide)),
        ("parameters", with_parameters(256, |_| "1".into())),
        ("sizes", with_parameters(129, |n| format!("M{n}, N{n}"))),
        ("statements", with_statements(4097, |_| "x = x;\n".into())),
        ("views", views(17)),
        ("programs", programs(4097)),
        ("axes", constant("[[[[[[[[[1]]]]]]]]]")),
        ("side", constant("lower((1 << 20) + 1)")),
        ("runs", constant("strided(1 << 20, 2)")),
        (
            "entries",
            constant("pattern(1 << 20, 1 << 20, |r, c| r < c)"),
        ),
        ("bigbird", constant("bigbird(1 << 20, 1, 1, 1)")),
        (
            "steps",
            constant("sum(1 << 20, |a| sum(1 << 20, |b| a ^ b))"),
        ),
        ("tables", computing(&tables, "i")),
    ];
    let mut summary = String::new();
    for (name, source) in cases {
        let error = refused(&source);
        assert_eq!(error.code, Code::Limit, "{name}: {error:?}");
        let help = error.help.as_deref().unwrap_or("-");
        summary += &format!("{name}: {}\n    {help}\n", error.message);
        let report = render_text(&[error], "a.attn", &source, false);
        assert!(report.len() < 4000, "{name}: {report}");
    }
    snapshot("limits", &summary);
}

#[test]
fn a_flood_of_errors_is_cut_off() {
    for mistake in ["const = 1;\n", "const A# = B;\n"] {
        let source = numbered(1000, |n| mistake.replace('#', &n.to_string()));
        let found = diagnostics(&source);
        assert_eq!(found.len(), 51);
        assert_eq!(found[50].message, "stopped after 50 errors");
    }
}
