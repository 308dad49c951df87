//! Compiles this crate's kernels.

use attnc_compiler::{Build, Target};

fn main() {
    Build::new("kernels/attention.attn").compile();

    Build::new("kernels/names.attn")
        .targets([Target::Sm80])
        .max_memory(1 << 20)
        .variant("single", [("GAIN", 1)])
        .variant("match", [("GAIN", 2)])
        .compile();
}
