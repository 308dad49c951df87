//! Prints the module that `tests/formats` keeps for a new format.

use attnc_compiler::Target;

fn main() {
    let compiled = attnc_tests::step::compile(&[Target::Sm80]);
    print!("{}", compiled.module.ptx());
}
