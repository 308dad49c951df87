//! Turns each `rust` block into a documentation test, named after its page and line.

#[path = "src/blocks.rs"]
mod blocks;

use std::path::PathBuf;
use std::{env, fs};

use blocks::{Block, blocks, roots};

fn main() {
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    for root in roots() {
        println!("cargo::rerun-if-changed={}", root.display());
    }
    // attnc-candle runs its own page, since candle is not part of this build.
    let is_ours = |block: &&Block| !block.page.ends_with("candle.md");
    let snippets: String = blocks("rust").iter().filter(is_ours).map(snippet).collect();
    assert!(!snippets.is_empty(), "the manual has Rust");
    fs::write(out_dir.join("snippets.rs"), snippets).expect("OUT_DIR is writable");

    let programs = blocks("attn");
    let program = programs.iter().find(|b| b.page.ends_with("embedding.md"));
    let code = &program.expect("embedding.md has a program").code;
    // Cargo watches this copy too, so writing it every time would never let the build settle.
    let source = out_dir.join("attention.attn");
    if fs::read_to_string(&source).ok().as_ref() != Some(code) {
        fs::write(&source, code).expect("OUT_DIR is writable");
    }
    attnc_compiler::Build::new(source).compile();
}

fn snippet(Block { page, line, code }: &Block) -> String {
    let stem = page.file_stem().unwrap_or_default().to_string_lossy();
    let name = stem.to_lowercase().replace(['-', '.'], "_");
    // A test function would be left out of the build.
    let mut code = code.replace("#[test]", "");
    if !code.contains("fn main(") {
        code += "Ok::<(), Box<dyn std::error::Error>>(())\n";
    }
    let test = format!("```no_run\n{code}```");
    format!("#[doc = {test:?}]\nmod {name}_line_{line} {{}}\n")
}
