//! What users read. Each case is a file in `snapshots/diagnostics`.

use std::collections::HashSet;

use attnc_lang::{Code, render_json, render_text};

use crate::support::{accepted, lower_file, repository, sources};

#[test]
fn reports() {
    insta::glob!("../../../snapshots", "diagnostics/*.attn", |path| {
        let (source, lowered) = lower_file(path);
        let file = path.file_name().unwrap().to_str().unwrap();
        let report = render_text(&lowered.diagnostics, file, &source, false);
        assert!(!report.is_empty());
        snapshot(path.file_stem().unwrap().to_str().unwrap(), &report);
    });
}

#[test]
fn report_as_json() {
    let (source, lowered) = lower_file(&repository().join("snapshots/diagnostics/warnings.attn"));
    let report = render_json(&lowered.diagnostics, "warnings.attn", &source);
    snapshot("warnings_as_json", &report);
}

pub fn snapshot(name: &str, report: &str) {
    let mut settings = insta::Settings::new();
    settings.set_snapshot_path("../../../snapshots/diagnostics");
    settings.set_prepend_module_to_snapshot(false);
    settings.set_omit_expression(true);
    settings.bind(|| insta::assert_snapshot!(name, report));
}

#[test]
fn every_code_has_a_case() {
    let cases = sources(&repository().join("snapshots/diagnostics"));
    let reported = cases.iter().flat_map(|path| lower_file(path).1.diagnostics);
    let seen: HashSet<_> = reported.map(|diagnostic| diagnostic.code).collect();
    let unseen: Vec<_> = (Code::ALL.iter().filter(|code| !seen.contains(code))).collect();
    let of_the_passes = [&Code::OverBudget, &Code::Unbounded, &Code::Unsupported];
    assert_eq!(unseen, of_the_passes);
}

#[test]
fn the_examples_get_none() {
    let examples = sources(&repository().join("examples"));
    assert!(!examples.is_empty());
    for path in examples {
        accepted(&std::fs::read_to_string(path).unwrap());
    }
}
