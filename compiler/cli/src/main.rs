//! Compiles attention programs to tensor-core PTX, and runs them.

fn main() {}
