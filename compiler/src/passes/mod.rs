//! The passes that turn a raw program into what backends take.

mod algebra;
pub(crate) mod capture;
mod epilogue;
mod fuse;
pub(crate) mod graph;
mod hazards;
mod legalise;
mod linear;
pub(crate) mod memory;
mod sequences;
mod simplify;
mod sparsity;

use attnc_ir::{
    Compiled, DType, Exprs, MAX_DEPTH, Map, Op, Program, Tensor, TensorInfo, TensorKind, Value, Var,
};

/// The decisions that a person would want to hear of, one sentence each.
pub(crate) type Notes = Vec<String>;

/// An expression grew deeper than a module may hold. It serves the operation into this tensor.
#[derive(Debug)]
pub(crate) struct TooDeep(pub Option<Tensor>);

type Pass = fn(&mut Program, &mut Notes);

const PASSES: [(&str, Pass); 4] = [
    ("legalise", legalise::legalise),
    ("simplify", |program, notes| {
        simplify::simplify(program);
        hazards::separate(program, notes);
    }),
    ("graph", |program, notes| {
        graph::prune(program, notes);
        fuse::fuse_closures(program, notes);
        epilogue::fuse_epilogues(program, notes);
        graph::prune(program, notes);
    }),
    ("sparsity", |program, _| {
        sparsity::fold(program);
        // Summaries are made before it is known whether a tile test will keep them.
        graph::prune(program, &mut Notes::new());
    }),
];

/// Leaves a raw program optimised. `watch` sees it after each pass.
pub(crate) fn optimise(
    program: &mut Program,
    watch: &mut dyn FnMut(&str, &Program),
) -> Result<Notes, TooDeep> {
    let mut notes = Notes::new();
    for (name, pass) in PASSES {
        pass(program, &mut notes);
        graph::remove_unused(program);
        let too_deep = |op: &&Op| {
            graph::roots(op)
                .into_iter()
                .any(|root| program.exprs.depth(root) > MAX_DEPTH)
        };
        if let Some(op) = program.ops.iter().find(too_deep) {
            return Err(TooDeep(Some(program.storage(op.targets()[0]))));
        }
        watch(name, program);
    }
    Ok(notes)
}

/// Drops the expressions that nothing holds any more.
pub(crate) fn compact(compiled: &mut Compiled) -> Result<(), TooDeep> {
    let old = std::mem::take(&mut compiled.program.exprs);
    let (mut exprs, mut moved) = (Exprs::default(), std::collections::HashMap::new());
    let mut roots = compiled.values_mut();
    for value in old.reachable(roots.iter().map(|root| **root)) {
        if old.depth(value) > MAX_DEPTH {
            return Err(TooDeep(None));
        }
        let mut expr = old[value].clone();
        expr.operands_mut()
            .iter_mut()
            .for_each(|operand| *operand = moved[operand]);
        moved.insert(value, exprs.intern(expr));
    }
    roots.iter_mut().for_each(|root| **root = moved[root]);
    compiled.program.exprs = exprs;
    Ok(())
}

fn shape(program: &Program, tensor: Tensor) -> Vec<Value> {
    program.tensors[tensor].shape.clone()
}

/// `Var::Index` for each axis.
fn indices(program: &mut Program, rank: usize) -> Vec<Value> {
    (0..rank)
        .map(|axis| program.exprs.var(Var::Index(axis as u8)))
        .collect()
}

/// Whether the indices lie within the tensor's own shape.
fn in_shape(program: &mut Program, tensor: Tensor, at: &[Value]) -> Value {
    let always = program.exprs.bool(true);
    at.iter()
        .zip(shape(program, tensor))
        .fold(always, |all, (&index, extent)| {
            let within = program.exprs.in_range(index, extent);
            program.exprs.and(all, within)
        })
}

fn temporary(program: &mut Program, name: String, dtype: DType, shape: Vec<Value>) -> Tensor {
    program.tensors.push(TensorInfo {
        name,
        dtype,
        shape,
        kind: TensorKind::Temporary,
    })
}

/// A temporary with the type and shape of `model`, named `model.role`.
fn temporary_like(program: &mut Program, model: Tensor, role: &str) -> Tensor {
    let info = &program.tensors[model];
    temporary(
        program,
        format!("{}.{role}", info.name),
        info.dtype,
        info.shape.clone(),
    )
}

fn copy(program: &mut Program, target: Tensor, source: Tensor) -> Op {
    let at = indices(program, program.tensors[target].shape.len());
    Op::Map(Map {
        target,
        value: program.load(source, at),
    })
}
