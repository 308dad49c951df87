//! From text to a syntax tree.

pub mod ast;
mod expressions;
mod items;
mod parser;
pub mod token;

pub use expressions::number;
pub use parser::parse;
