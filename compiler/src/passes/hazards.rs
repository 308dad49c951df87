//! A right-hand side is read before its target is written, so some results need a detour.

use attnc_ir::{DType, Expr, Map, Op, Program, Value};

use super::graph::{loads, reads};
use super::{Notes, copy, indices, temporary, temporary_like};

/// Routes whatever an operation both reads and writes through a temporary.
pub(super) fn separate(program: &mut Program, notes: &mut Notes) {
    for mut op in std::mem::take(&mut program.ops) {
        if !reads_its_target(program, &op) {
            program.ops.push(op);
            continue;
        }
        let read = reads(program, &op);
        let name = &program.tensors[op.targets()[0]].name;
        notes.push(format!(
            "the {} into `{name}` goes through a temporary, because it reads what it writes",
            op.category()
        ));
        let targets = match &mut op {
            Op::Map(map) => vec![&mut map.target],
            Op::Attention(attention) => [&mut attention.out]
                .into_iter()
                .chain(&mut attention.lse)
                .collect(),
            Op::Scatter(scatter) => {
                let target = &program.tensors[scatter.target];
                let (name, dtype) = (format!("{}.staged", target.name), target.dtype);
                let position = scatter.position.iter_mut().map(|index| (index, DType::I64));
                let guard = scatter.guard.iter_mut().map(|guard| (guard, DType::Bool));
                for (value, dtype) in position.chain(guard).chain([(&mut scatter.value, dtype)]) {
                    if loads(program, [*value]).any(|load| load.0 == scatter.target) {
                        *value = stage(program, &name, dtype, &scatter.shape, *value);
                    }
                }
                Vec::new()
            }
            Op::Merge(_) => unreachable!("merges are lowered first"),
        };
        let mut copies = Vec::new();
        for target in targets.into_iter().filter(|target| read.contains(target)) {
            let staged = temporary_like(program, *target, "staged");
            copies.push(copy(program, std::mem::replace(target, staged), staged));
        }
        program.ops.push(op);
        program.ops.extend(copies);
    }
}

/// Whether an operation reads what it writes, other than a map reading the very element.
pub(super) fn reads_its_target(program: &Program, op: &Op) -> bool {
    let Op::Map(map) = op else {
        let read = reads(program, op);
        return op
            .targets()
            .into_iter()
            .any(|target| read.contains(&program.storage(target)));
    };
    let is_own = |(axis, &index): (usize, &Value)| {
        program.exprs[index] == Expr::Var(attnc_ir::Var::Index(axis as u8))
    };
    loads(program, [map.value])
        .any(|(tensor, at)| tensor == map.target && !at.iter().enumerate().all(is_own))
}

/// Stores `value` now, and gives the read that stands for it.
fn stage(program: &mut Program, name: &str, dtype: DType, shape: &[Value], value: Value) -> Value {
    let target = temporary(program, name.to_owned(), dtype, shape.to_vec());
    program.ops.push(Op::Map(Map { target, value }));
    let at = indices(program, shape.len());
    program.load(target, at)
}
