//! Compiles the code in attnc's README and manual.
//!
//! Each `rust` block is a documentation test that is built but not run. It may use `?` outside any
//! function, and may include the bindings of the first program in `docs/embedding.md`.

mod blocks;

pub use blocks::{Block, blocks, roots};

#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/snippets.rs"));
