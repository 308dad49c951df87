//! `compile`, `check` and `explain`.

use serde_json::{Value, json};

use crate::{ATTEND, Folder};

#[test]
fn a_module_follows_its_target_and_definitions() {
    let folder = Folder::new();
    let mut modules = Vec::new();
    for (options, target) in [
        ("", "sm_80"),
        ("-D D=128", "sm_80"),
        ("--schedule rows=64", "sm_80"),
        ("--target sm_86", "sm_86"),
        ("--target sm_89", "sm_89"),
        ("--target sm_90a", "sm_90a"),
    ] {
        let words = format!("compile p.attn -o p.ptx {options}");
        assert_eq!(folder.attnc(&words).ok(), "");
        let ptx = folder.text("p.ptx");
        assert!(ptx.is_ascii() && ptx.contains(&format!("\n.target {target}\n")));
        assert!(!modules.contains(&ptx), "{options}");
        modules.push(ptx);
    }
    let words = "compile p.attn -o p.ptx -D E=1";
    folder.attnc(words).fails(1, "`E`");
}

#[test]
fn a_schedule_that_cannot_fit_is_refused_with_its_figures() {
    let folder = Folder::new();
    for (options, why) in [
        ("-D D=256 --schedule keys=128,stages=2", "shared memory"),
        ("-D D=128 --schedule rows=128,keys=128,warps=4", "registers"),
        ("--schedule rows=7", "not a tile"),
    ] {
        let outcome = folder.attnc(&format!("check p.attn {options}"));
        assert!(outcome.err.contains("` fits"), "{outcome:?}");
        outcome.fails(1, why);
    }
}

#[test]
fn check_mode_finds_a_stale_output_and_writes_nothing() {
    let folder = Folder::new();
    let words = "compile p.attn -o p.ptx --header p.h";
    let check = format!("{words} --check");
    folder.attnc(&check).fails(1, "`p.ptx`");
    folder.attnc(words).ok();
    folder.attnc(&check).ok();
    let before = folder.text("p.ptx");
    folder.write("p.attn", ATTEND.replace("64", "32"));
    folder.attnc(&check).fails(1, "`p.ptx` is stale");
    assert!(folder.text("p.ptx") == before);
}

#[test]
fn check_reports_on_every_file_with_line_and_column() {
    let folder = Folder::new();
    folder.write("bad.attn", ATTEND.replace("causal", "casual"));
    let outcome = folder.attnc("check bad.attn p.attn absent.attn");
    assert!(outcome.out.is_empty() && outcome.err.contains("bad.attn:4:35"));
    outcome.fails(1, "`absent.attn`");
    assert_eq!(folder.attnc("check p.attn two.attn").err, "");
    assert_eq!(folder.made(), ["bad.attn"]);
}

#[test]
fn diagnostics_come_as_one_json_object_on_each_line() {
    let folder = Folder::new();
    folder.write("bad.attn", ATTEND.replace("causal", "casual"));
    let messages = |words: &str| -> Vec<Value> {
        let words = format!("{words} --message-format json");
        let outcome = folder.with(&[("CLICOLOR_FORCE", "1")], &words);
        assert_eq!(outcome.status, Some(1));
        let lines = outcome.err.lines();
        lines
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    };
    let found = messages("check bad.attn absent.attn");
    let codes: Vec<_> = found.iter().map(|message| &message["code"]).collect();
    assert_eq!(codes, ["unknown-name", "load"]);
    let found = messages("run p.attn --backend cuda");
    let severities: Vec<_> = found.iter().map(|own| &own["severity"]).collect();
    assert_eq!(severities, ["note", "error"]);
}

#[test]
fn explain_gives_memory_at_the_sizes_or_else_at_the_bounds() {
    let folder = Folder::new();
    let plan = |words: &str| folder.attnc(words).json()["programs"][0].clone();
    for (sizes, bytes) in [("", 512 * 128), ("--size N=100", 100 * 128)] {
        let memory = &plan(&format!("explain p.attn --json {sizes}"))["memory"];
        assert_eq!(memory["largest_buffer_bytes"], bytes);
        assert_eq!(memory["readback_bytes"], bytes);
        assert_eq!(memory["dynamic_buffers"], 0);
        let workspace = memory["workspace_bytes"].as_u64().unwrap();
        assert_eq!(memory["peak_bytes"], 3 * bytes + workspace);
    }
    let scale = plan("explain two.attn --json");
    assert_eq!(scale["memory"]["dynamic_buffers"], 2);
    let capture = json!({
        "input_device_capacity": 2,
        "output_device_capacity": 1,
        "output_readback_capacity": 1,
        "kernel_pointer_capacity": 3,
        "kernel_argument_capacity": 4,
        "resident_input_replay_safe": true,
        "bindings": ["x", "by", "y"],
    });
    assert_eq!(scale["capture"], capture);
    folder.attnc("explain p.attn --size N=513").fails(1, "512");
    folder.attnc("explain p.attn --size M=1").fails(1, "`N`");
}

#[test]
fn explain_draws_the_mask_and_prints_each_stage() {
    let folder = Folder::new();
    let text = folder.attnc("explain p.attn --svg mask.svg").ok();
    assert!(text.contains("skipped by the key range"), "{text}");
    assert!(folder.text("mask.svg").ends_with("</svg>\n"));
    let emit = |what| folder.attnc(&format!("explain p.attn --emit {what}")).ok();
    assert!(emit("ir").contains("// after sparsity"));
    assert!(emit("outline").contains("attnc_attend_0_prefill"));
}

#[test]
fn budgets_hold_for_every_command_that_takes_them() {
    let folder = Folder::new();
    folder.attnc("compile p.attn -o p.ptx").ok();
    for command in [
        "compile p.attn -o out",
        "explain p.attn --svg out",
        "run p.attn --backend sim --size N=512 -o out",
        "run p.ptx --backend sim --size N=512 -o out",
    ] {
        for budget in ["--max-buffer 65535", "--max-memory 0.1MB"] {
            let outcome = folder.attnc(&format!("{command} {budget}"));
            outcome.fails(1, "budget");
            assert_eq!(folder.made(), ["p.ptx"]);
        }
    }
    let ample = "compile p.attn -o out --max-buffer 64KiB --max-memory 1.5GB";
    folder.attnc(ample).ok();
    let small = "run p.attn --backend sim --size N=32 --max-buffer 4096";
    folder.attnc(small).ok();
    let unbounded = "compile two.attn -o out --max-memory 1GB";
    folder.attnc(unbounded).fails(1, "where N <=");
}
