//! Runs an optimised attention's folded mask on concrete data, and holds it against the raw mask.

use std::collections::HashMap;

use attnc_ir::{
    Attention, DType, Evaluator, Inputs, Op, Program, Scalar, SizesOnly, Tensor, Type, Value, Var,
};

/// Sizes, and the contents of tensors.
pub struct World {
    pub sizes: Vec<i64>,
    tensors: HashMap<Tensor, (Vec<i64>, Vec<Scalar>)>,
}

impl Inputs for World {
    fn launch(&self, var: Var) -> i64 {
        SizesOnly(&self.sizes).launch(var)
    }

    fn element(&self, tensor: Tensor, indices: &[i64]) -> Scalar {
        let (shape, elements) = &self.tensors[&tensor];
        elements[shape
            .iter()
            .zip(indices)
            .fold(0, |flat, (extent, index)| flat * extent + index) as usize]
    }
}

/// How many tiles a backend would skip, and how many would be skipped by one that saw every element.
#[derive(Debug, Default, PartialEq)]
pub struct Tally {
    pub skipped: usize,
    pub empty: usize,
}

impl World {
    /// `contents` gives a parameter's elements by its name and their row-major position.
    pub fn new(
        program: &Program,
        sizes: &[i64],
        mut contents: impl FnMut(&str, DType, i64) -> i64,
    ) -> World {
        let mut world = World {
            sizes: sizes.to_vec(),
            tensors: HashMap::new(),
        };
        for (tensor, info) in program.parameters() {
            let shape = Evaluator::default().shape(program, &world, tensor);
            let elements = (0..shape.iter().product()).map(|at| {
                match (info.dtype.ty(), contents(&info.name, info.dtype, at)) {
                    (Type::Float, x) => Scalar::Float(x as f32),
                    (_, x) => info.dtype.round(Scalar::Int(x)),
                }
            });
            world
                .tensors
                .insert(tensor, (shape.clone(), elements.collect()));
        }
        world
    }

    /// Runs the closures that precede the attention, which is the last operation.
    pub fn summarise(&mut self, program: &Program) {
        for op in &program.ops {
            let Op::Map(map) = op else { continue };
            let mut evaluator = Evaluator::default();
            let shape = evaluator.shape(program, self, map.target);
            let elements = (0..shape.iter().product()).map(|mut at: i64| {
                for (axis, extent) in shape.iter().enumerate().rev() {
                    evaluator.set_int(Var::Index(axis as u8), at % extent);
                    at /= extent;
                }
                program.tensors[map.target]
                    .dtype
                    .round(evaluator.get(program, self, map.value))
            });
            let elements = elements.collect();
            self.tensors.insert(map.target, (shape, elements));
        }
    }

    /// Checks every promise of `Folded` for one sequence, over tiles of `[heads, queries, keys]`.
    pub fn check(
        &self,
        raw: &Program,
        optimised: &Program,
        batch: i64,
        tile: [i64; 3],
    ) -> Result<Tally, String> {
        let op = attention(optimised);
        let folded = op.folded.as_ref().expect("it is optimised");
        let (mut before, mut after) = (Probe::new(raw, self), Probe::new(optimised, self));
        after.set(&[(Var::Batch, batch)]);
        let [q_len, kv_len, heads] = [folded.q_len, folded.kv_len, op.geometry(optimised).heads]
            .map(|value| after.int(value));
        let pool = after.int(optimised.tensors[op.k].shape[0]);
        for probe in [&mut before, &mut after] {
            probe.set(&[
                (Var::Batch, batch),
                (Var::QLen, q_len),
                (Var::KvLen, kv_len),
            ]);
        }
        let mut tally = Tally::default();
        for (h0, h1) in pieces(heads, tile[0]) {
            for (i0, i1) in pieces(q_len, tile[1]) {
                // For each key: in how many of the tile's rows the mask holds, and the residual.
                let (mut visible, mut residual) =
                    (vec![0; kv_len as usize], vec![0; kv_len as usize]);
                let (mut lowest, mut highest) = (kv_len, 0);
                for (h, i) in (h0..=h1).flat_map(|h| (i0..=i1).map(move |i| (h, i))) {
                    for probe in [&mut before, &mut after] {
                        probe.set(&[(Var::Head, h), (Var::Query, i)]);
                    }
                    let [first, end] = [folded.first, folded.end].map(|value| after.int(value));
                    ensure(
                        [first, end].iter().all(|key| (0..=kv_len).contains(key)),
                        || format!("row {h}, {i} has keys {first}..{end}"),
                    )?;
                    (lowest, highest) = (lowest.min(first), highest.max(end));
                    for j in 0..kv_len {
                        for probe in [&mut before, &mut after] {
                            probe.set(&[(Var::Key, j)]);
                        }
                        let masked = before.int(attention(raw).mask) == 1;
                        let present = folded
                            .page
                            .is_none_or(|page| (0..pool).contains(&after.int(page)));
                        let rest = folded
                            .residual
                            .is_none_or(|tests| after.int(tests.element) == 1);
                        let same = (masked && present) == ((first..end).contains(&j) && rest)
                            && masked == (after.int(op.mask) == 1);
                        ensure(same, || format!("element {h}, {i}, {j} changed"))?;
                        visible[j as usize] += i64::from(masked && present);
                        residual[j as usize] += i64::from(rest);
                    }
                }
                after.set(&[
                    (Var::FirstHead, h0),
                    (Var::LastHead, h1),
                    (Var::FirstQuery, i0),
                    (Var::LastQuery, i1),
                ]);
                let rows = (h1 - h0 + 1) * (i1 - i0 + 1);
                for (j0, j1) in pieces(kv_len, tile[2]) {
                    let keys = j0 as usize..=j1 as usize;
                    let mut skipped = j1 < lowest || j0 >= highest;
                    if let Some(tests) = folded.residual {
                        after.set(&[(Var::FirstKey, j0), (Var::LastKey, j1)]);
                        let [may, must, next] =
                            [tests.may, tests.must, tests.next].map(|value| after.int(value));
                        let failure =
                            |what| move || format!("{what} in the tile at {h0}, {i0}, {j0}");
                        ensure(
                            may == 1 || residual[keys.clone()].iter().all(|&n| n == 0),
                            failure("a true element is skipped"),
                        )?;
                        ensure(
                            must == 0 || residual[keys.clone()].iter().all(|&n| n == rows),
                            failure("a false element is kept"),
                        )?;
                        ensure(
                            (j0..=kv_len).contains(&next),
                            failure("`next` is out of range"),
                        )?;
                        ensure(
                            residual[j0 as usize..next as usize].iter().all(|&n| n == 0),
                            failure("`next` leaps too far"),
                        )?;
                        skipped |= may == 0;
                    }
                    tally.skipped += usize::from(skipped);
                    tally.empty += usize::from(visible[keys].iter().all(|&n| n == 0));
                }
            }
        }
        Ok(tally)
    }
}

/// The last operation.
pub fn attention(program: &Program) -> &Attention {
    match program.ops.last() {
        Some(Op::Attention(attention)) => attention,
        _ => panic!("the last operation is not an attention:\n{program}"),
    }
}

/// Evaluates one program's expressions in a world.
pub struct Probe<'a> {
    program: &'a Program,
    world: &'a World,
    evaluator: Evaluator,
}

impl<'a> Probe<'a> {
    pub fn new(program: &'a Program, world: &'a World) -> Self {
        Probe {
            program,
            world,
            evaluator: Evaluator::default(),
        }
    }

    pub fn set(&mut self, vars: &[(Var, i64)]) {
        vars.iter()
            .for_each(|&(var, value)| self.evaluator.set_int(var, value));
    }

    pub fn get(&mut self, value: Value) -> Scalar {
        self.evaluator.get(self.program, self.world, value)
    }

    pub fn int(&mut self, value: Value) -> i64 {
        self.get(value).int()
    }
}

fn pieces(length: i64, step: i64) -> impl Iterator<Item = (i64, i64)> {
    (0..length)
        .step_by(step as usize)
        .map(move |first| (first, (first + step).min(length) - 1))
}

fn ensure(holds: bool, failure: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(failure()) }
}
