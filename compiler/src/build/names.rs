//! Rust identifiers for a source's names.

use std::collections::BTreeSet;

/// What Rust refuses even after `r#`.
const FORBIDDEN: [&str; 5] = ["_", "self", "Self", "super", "crate"];

/// The type parameter of every generated struct.
pub(super) const MEMORY: &str = "Memory";

/// Whether `r#name` is an identifier.
pub(super) fn is_identifier(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c == '_' || c.is_ascii_alphanumeric())
        && !FORBIDDEN.contains(&name)
}

/// A field for each parameter: its own name where Rust allows that, else with `_` added.
pub(super) fn fields<'a>(parameters: impl Iterator<Item = &'a str>) -> Vec<String> {
    let fields = distinct(parameters.map(str::to_owned).collect(), &[]);
    fields.iter().map(|field| format!("r#{field}")).collect()
}

/// A struct for each program: its name in upper camel case, with `_` added where that is taken.
pub(super) fn structs<'a>(programs: impl Iterator<Item = &'a str>) -> Vec<String> {
    distinct(programs.map(camel_case).collect(), &[MEMORY])
}

fn camel_case(name: &str) -> String {
    let capitalised = |word: &str| {
        let mut letters = word.chars();
        let first = letters.next().map(|letter| letter.to_ascii_uppercase());
        String::from_iter(first.into_iter().chain(letters))
    };
    let joined: String = name.split('_').map(capitalised).collect();
    if joined.starts_with(char::is_alphabetic) {
        return joined;
    }
    format!("Program{joined}")
}

/// Lengthens the names that cannot stay, never to one that another has already.
fn distinct(mut names: Vec<String>, reserved: &[&str]) -> Vec<String> {
    let wanted = BTreeSet::from_iter(names.clone());
    let unusable = FORBIDDEN.iter().chain(reserved);
    let mut taken: BTreeSet<String> = unusable.map(|&name| name.to_owned()).collect();
    for name in &mut names {
        if taken.contains(name) {
            while taken.contains(name) || wanted.contains(name) {
                name.push('_');
            }
        }
        taken.insert(name.clone());
    }
    names
}
