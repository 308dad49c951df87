//! Finds the instructions that only matter while a condition holds which is fixed for a whole run.
//!
//! The optimiser joins such a condition by `&&` to each test that reads a table made only for speed.
//! A skipped instruction's register holds anything, which the bitwise `And` with zero discards.

use std::collections::HashMap;

use attnc_ir::{BinaryOp, Captures};

use crate::code::bytecode::{Action, Compute, Conversion, Instruction};
use crate::code::register::{Kind, Register};

/// Sets each instruction's guard. The `results` are read after the last.
pub(super) fn assign(instructions: &mut [Instruction], results: &[Register]) {
    // The registers that hold a chunk of a fixed integer, and where each is written.
    let mut fixed = HashMap::new();
    for (position, instruction) in instructions.iter().enumerate() {
        if let Action::Compute(result, Compute::Convert(Conversion::Splat, _)) = instruction.action
            && result.kind == Kind::I32
            && instruction.captures.within(Captures::LAUNCH)
        {
            fixed.insert(result, position);
        }
    }

    // For each register, the guard that all its readers share.
    let mut guards: HashMap<_, _> = results.iter().map(|&result| (result, None)).collect();
    for (position, instruction) in instructions.iter_mut().enumerate().rev() {
        if let Action::Compute(result, _) = instruction.action {
            let guard: Option<Register> = guards.get(&result).copied().flatten();
            instruction.guard = guard.filter(|guard| fixed[guard] < position);
        }
        for operand in instruction.action.operands() {
            let mut guard = instruction.guard;
            if let Action::Compute(_, Compute::Cheap(BinaryOp::And, pair)) = instruction.action {
                let mut others = pair.into_iter().filter(|&other| other != operand);
                guard = guard.or(others.find(|other| fixed.contains_key(other)));
            }
            let shared = guards.entry(operand).or_insert(guard);
            *shared = shared.filter(|_| *shared == guard);
        }
    }
}
