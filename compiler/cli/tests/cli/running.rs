//! `run`, `bench` and `sim`.

use safetensors::SafeTensors;
use serde_json::Value;

use crate::{ATTEND, ATTNC, Folder, GPU, Outcome, repository};

/// The bytes of each tensor in a file, by name.
fn tensors(file: &[u8]) -> Vec<(String, Vec<u8>)> {
    let all = SafeTensors::deserialize(file).unwrap().tensors();
    let mut all = Vec::from_iter(all.into_iter().map(|(name, x)| (name, x.data().to_vec())));
    all.sort();
    all
}

#[test]
fn every_backend_writes_each_out_and_inout_from_a_module_alone() {
    let folder = Folder::new();
    folder.attnc("compile two.attn -o two.ptx").ok();
    std::fs::remove_file(folder.path("two.attn")).unwrap();
    for backend in ["sim", "cpu", "cuda", "auto"] {
        let run = |words: &str| {
            let words = format!("run two.ptx --backend {backend} -o out {words}");
            folder.with(&[GPU], &words).ok();
            tensors(&folder.bytes("out"))
        };
        let scaled = [2f32, -5.0, 0.5].map(f32::to_le_bytes).concat();
        let words = "--program scale --size N=3 --set x=1,-2.5,0.25 --set by=2 --save-inputs in";
        assert_eq!(run(words), [("y".into(), scaled.clone())]);
        assert_eq!(run("--program scale --inputs in"), [("y".into(), scaled)]);
        let counted = [11i32, 22].map(i32::to_le_bytes).concat();
        assert_eq!(
            run("--program count --set n=10,20"),
            [("n".into(), counted)]
        );
    }
}

#[test]
fn auto_says_where_it_runs_and_why() {
    let folder = Folder::new();
    let said = |variables: &[_], options: &str| {
        let outcome = folder.with(variables, &format!("run p.attn --size N=20 {options}"));
        assert!(
            outcome.out.starts_with("o: f16[1, 1, 20, 64]"),
            "{outcome:?}"
        );
        outcome.err
    };
    assert!(said(&[GPU], "").contains("running on CUDA"));
    assert!(said(&[], "--threads 3").contains("running on the CPU with 3 workers; CUDA is not"));
    assert!(said(&[GPU], "--target sm_90a").contains("CUDA is not usable"));
}

#[test]
fn random_inputs_follow_the_seed() {
    let folder = Folder::new();
    let inputs = |seed: u32| {
        let words = format!("run p.attn --backend sim --size N=4 --seed {seed} --save-inputs in");
        folder.attnc(&words).ok();
        folder.bytes("in")
    };
    assert!(inputs(1) == inputs(1) && inputs(1) != inputs(2));
}

#[test]
fn check_fails_on_a_wrong_kernel() {
    let folder = Folder::new();
    folder.attnc("compile two.attn -o two.ptx").ok();
    let run = "run two.ptx --program scale --backend sim --check";
    assert!(folder.attnc(run).ok().contains("`y` agrees"));
    let ptx = folder.text("two.ptx");
    let wrong = ptx
        .replace("mul.f32", "add.f32")
        .replace("mul.rn.f32", "add.rn.f32");
    assert!(wrong != ptx);
    folder.write("two.ptx", wrong);
    let outcome = folder.attnc(&format!("{run} -o out"));
    outcome.fails(1, "differs from the f64 reference");
    assert_eq!(folder.made(), ["two.ptx"]);
}

#[test]
fn bad_sizes_and_values_are_refused_by_name() {
    let folder = Folder::new();
    for (words, why) in [
        ("p.attn --size N=513", "512"),
        ("p.attn --size M=3", "`M`"),
        ("p.attn --program other", "`attend`"),
        ("p.attn --set o=1", "not one of the inputs"),
        ("p.attn --set q=1,2", "2 values"),
        ("two.attn --program count --set n=0.5", "`0.5`"),
        ("two.attn --program scale --size N=99999999999999", "`N`"),
    ] {
        let outcome = folder.attnc(&format!("run --backend sim {words}"));
        outcome.fails(1, why);
    }
}

#[test]
fn the_interpreter_counts_and_the_profiler_traces() {
    let folder = Folder::new();
    let words = "run p.attn --backend sim --size N=256 --stats stats --trace trace";
    folder.attnc(words).ok();
    let json = |name| serde_json::from_str::<Value>(&folder.text(name)).unwrap();
    let count = |name: &str| json("stats")[name].as_u64().expect(name);
    let all_pairs = 4 * 256 * 256 * 64;
    assert!((all_pairs / 2..all_pairs).contains(&count("tensor_flops")));
    assert!(count("global_bytes_read") >= 2 * 256 * 128);
    assert!(count("bank_conflicts") < count("shared_wavefronts"));
    assert!(count("instructions") > 0 && count("main_blocks") > 0);
    let trace = json("trace");
    let events = trace["traceEvents"].as_array().unwrap();
    assert!(events.iter().any(|event| event["cat"] == "attention"));
}

#[test]
fn a_mask_that_nothing_can_analyse_still_skips_its_empty_tiles() {
    let folder = Folder::new();
    let flops = |mask: &str| {
        folder.write("p.attn", ATTEND.replace("causal", mask));
        let words = "run p.attn --backend sim --size N=512 --check --stats stats";
        folder.attnc(words).ok();
        let stats: Value = serde_json::from_str(&folder.text("stats")).unwrap();
        stats["tensor_flops"].as_u64().unwrap()
    };
    let first_half = "|i, j| sin(j * 0.01228) >= 0.0";
    assert_eq!(2 * flops(first_half), flops("|i, j| true"));
}

#[test]
fn the_gpu_s_memory_is_a_budget() {
    let small = [GPU, ("ATTNC_STANDIN_MEMORY", "100000")];
    let outcome = Folder::new().with(&small, "run p.attn --backend cuda --size N=512");
    outcome.fails(1, "budget");
}

#[test]
fn bench_gives_rates_only_where_they_are_real() {
    let folder = Folder::new();
    for (backend, is_real) in [("cpu", true), ("sim", false), ("cuda", false)] {
        let words = format!("bench p.attn --backend {backend} --size N=40 --runs 3 --check");
        let json = folder.with(&[GPU], &format!("{words} --json")).json();
        assert!(json["median_ms"].as_f64().unwrap() > 0.0 && json["runs"] == 3);
        assert_eq!(json["flops"], 4 * 64 * (40 * 41 / 2));
        assert_eq!(json["gflop_per_s"].is_number(), is_real);
        assert_eq!(json["operations"][0]["kind"], "attention");
        let table = folder.with(&[GPU], &words).ok();
        assert_eq!(table.contains("say nothing about a GPU"), !is_real);
    }
}

#[test]
fn sim_runs_bare_ptx() {
    let folder = Folder::new();
    let case = repository().join("tests/calibration/cases/01_vector_add");
    let mut command = folder.command(ATTNC);
    Outcome::of(
        command
            .args(["sim", "-o", "out"])
            .arg(case.join("launch.json")),
    )
    .ok();
    let expected = std::fs::read(case.join("expected.safetensors")).unwrap();
    assert!(tensors(&folder.bytes("out")) == tensors(&expected));
    folder.write("launch.json", "{");
    folder
        .attnc("sim launch.json -o new")
        .fails(1, "launch.json");
}
