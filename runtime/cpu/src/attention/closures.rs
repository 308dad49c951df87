//! Evaluates the mask, the score and the weight for a task's rows.

use std::ops::Range;

use attnc_ir::Var;

use super::rows::TaskRows;
use super::schedule::Task;
use super::spec::ClosureCode;
use crate::buffer::Buffer;
use crate::code::{Arms, Context, Extent, Interpreter, MAX_AREA, Shape, full_register};
use crate::error::OutOfMemory;
use crate::level::{Level, with_simd};
use crate::simd::{Simd, vectorised};

/// One worker's interpreters for a [`ClosureCode`].
pub(super) struct Closures {
    pub rows: TaskRows,
    row_side: Shape,
    range: Interpreter,
    residual: Option<Arms>,
    score: Option<Arms>,
    shortcut_score: Option<Arms>,
    weight: Option<Arms>,
    /// A block's `weight`, or 0 where the key is not seen.
    factors: Buffer,
    /// The residual mask of the last block of an even strip, and of an odd one.
    masks: [Buffer; 2],
}

/// A rectangle of scores: some of a task's rows against some keys.
#[derive(Default)]
pub(super) struct Block {
    pub rows: Range<usize>,
    pub keys: Range<usize>,
    /// If the residual mask removes some of it: where its elements start in what
    /// [`Closures::evaluate_mask`] gave for it.
    pub mask_offset: Option<usize>,
    pub takes_shortcut: bool,
}

impl Closures {
    pub fn new(code: &ClosureCode) -> Result<Closures, OutOfMemory> {
        let mask = || match code.residual {
            Some(_) => full_register(),
            None => Ok(Buffer::default()),
        };
        Ok(Closures {
            masks: [mask()?, mask()?],
            rows: TaskRows::EMPTY,
            row_side: code.row_side,
            range: Interpreter::new(&code.range)?,
            residual: Arms::optional(&code.residual)?,
            score: Arms::optional(&code.score)?,
            shortcut_score: Arms::optional(&code.shortcut_score)?,
            weight: Arms::optional(&code.weight)?,
            factors: Buffer::new(code.weight.as_ref().map_or(0, |_| MAX_AREA))?,
        })
    }

    /// Call it once in each run, since the sizes and the tensors may have changed.
    pub fn invalidate(&mut self, context: Context) {
        self.range.invalidate();
        self.by_element().for_each(|arms| arms.choose(context));
    }

    /// Finds a task's rows, `padded` of them, and their ranges of keys.
    pub fn begin(&mut self, task: &Task, padded: usize) {
        self.rows.fill(task, padded);
        task.sequence.set_variables(&mut self.range);
        for arms in self.by_element() {
            task.sequence.set_variables(arms.chosen());
        }
        let all_rows = Block {
            rows: 0..padded,
            keys: 0..1,
            mask_offset: None,
            takes_shortcut: false,
        };
        let extent = all_rows.set_variables(&mut self.range, &self.rows, self.row_side);
        self.range.run(task.operands.context, extent);

        let clamp = |key: i64| key.clamp(task.keys.start as i64, task.keys.end as i64) as usize;
        let ranges = self.range.result(0).iter().zip(self.range.result(1));
        for (row, (&first, &end)) in ranges.enumerate() {
            let keys = clamp(first)..clamp(end);
            let keys = if keys.is_empty() { 0..0 } else { keys };
            self.rows.first_key[row] = keys.start;
            self.rows.end_key[row] = keys.end;
        }
    }

    /// Where the range of a task's first row starts. It does not disturb the task at hand.
    pub fn first_key(&mut self, task: &Task) -> usize {
        let group = task.operands.group;
        let head = task.kv_head * group + task.rows.start % group;
        task.sequence.set_variables(&mut self.range);
        self.range
            .set(Var::Query, [(task.rows.start / group) as i64]);
        self.range.set(Var::Head, [head as i64]);
        self.range.run(task.operands.context, Extent::ONE);
        self.range.result::<i64>(0)[0].max(0) as usize
    }

    /// For each element of a block, 1 if the residual mask keeps it, and else 0.
    pub fn evaluate_mask(&mut self, task: &Task, block: &Block) -> &[u32] {
        let code = self.residual.as_mut().map(Arms::chosen);
        let code = code.expect("only a residual mask leaves a tile partial");
        let extent = block.set_variables(code, &self.rows, self.row_side);
        let mask = &mut self.masks[block.strip() % 2];
        code.run_into(task.operands.context, extent, mask);
        &mask.cast()[..extent.area()]
    }

    /// From now on, what a closure would prefetch waits for [`Closures::take_prefetches`].
    pub fn defer_prefetches(&mut self) {
        self.by_element().for_each(Arms::defer_prefetches);
    }

    /// Gives `take` the ranges of addresses that the closures will soon read.
    pub fn take_prefetches(&mut self, mut take: impl FnMut(Range<usize>)) {
        for arms in self.by_element() {
            arms.chosen().take_prefetches().for_each(&mut take);
        }
    }

    /// Applies the score, and then sets what the residual mask removes to `-inf`. `scores` is a
    /// [`crate::code::full_register`].
    pub fn apply<'a>(
        &mut self,
        task: &Task,
        block: &Block,
        scores: &'a mut Buffer,
    ) -> &'a mut [f32] {
        let context = task.operands.context;
        let score = if block.takes_shortcut {
            &mut self.shortcut_score
        } else {
            &mut self.score
        };
        if let Some(code) = score.as_mut().map(Arms::chosen) {
            let extent = block.set_variables(code, &self.rows, self.row_side);
            code.transform(context, Var::Score, extent, scores);
        }
        let scores = &mut scores[..block.rows.len() * block.keys.len()];
        if let Some(offset) = block.mask_offset {
            let mask = &self.masks[block.strip() % 2].cast::<u32>()[offset..];
            let scores = &mut *scores;
            with_simd!(context.level, simd => vectorised!(simd, remove_masked(mask, scores)));
        }
        scores
    }

    /// Evaluates `weight`, if there is one, for a block whose unseen keys have scores of `-inf`.
    pub fn evaluate_weight(&mut self, task: &Task, block: &Block, scores: &[f32]) {
        let context = task.operands.context;
        let Some(code) = self.weight.as_mut().map(Arms::chosen) else {
            return;
        };
        let extent = block.set_variables(code, &self.rows, self.row_side);
        code.run(context, extent);
        let pairs = scores.iter().zip(code.result::<f32>(0));
        let factors = &mut self.factors[..scores.len()];
        with_simd!(context.level, simd => vectorised!(simd, {
            for (factor, (&score, &weight)) in factors.iter_mut().zip(pairs) {
                // A NaN loses its payload, which rounding to bf16 could carry into the sign.
                let weight = if weight.is_nan() { f32::NAN } else { weight };
                *factor = if score == f32::NEG_INFINITY { 0.0 } else { weight };
            }
        }));
    }

    /// Multiplies some weights by what [`Closures::evaluate_weight`] gave, from element `first` on.
    #[inline]
    pub fn apply_weight(&self, level: Level, first: usize, weights: &mut [f32]) {
        if self.weight.is_none() {
            return;
        }
        let factors = &self.factors[first..][..weights.len()];
        with_simd!(level, simd => vectorised!(simd, {
            for (weight, factor) in weights.iter_mut().zip(factors) {
                *weight *= factor;
            }
        }));
    }

    fn by_element(&mut self) -> impl Iterator<Item = &mut Arms> {
        let scores = self.score.iter_mut().chain(&mut self.shortcut_score);
        scores.chain(&mut self.residual).chain(&mut self.weight)
    }
}

impl Block {
    /// Which of its task's strips it belongs to.
    pub fn strip(&self) -> usize {
        self.rows.start / self.rows.len()
    }

    pub fn area(&self) -> usize {
        self.rows.len() * self.keys.len()
    }

    /// Gives bytecode the block's queries, heads and keys, and returns the extent to run it on.
    pub fn set_variables(
        &self,
        code: &mut Interpreter,
        rows: &TaskRows,
        row_side: Shape,
    ) -> Extent {
        code.set(Var::Query, rows.query[self.rows.clone()].iter().copied());
        code.set(Var::Head, rows.head[self.rows.clone()].iter().copied());
        code.set(Var::Key, self.keys.clone().map(|key| key as i64));
        if row_side == Shape::Inner {
            Extent {
                outer: self.keys.len(),
                inner: self.rows.len(),
            }
        } else {
            Extent {
                outer: self.rows.len(),
                inner: self.keys.len(),
            }
        }
    }
}

/// It blends bits, since a choice between floats would become a masked store, which is slow.
#[inline(always)]
fn remove_masked(mask: &[u32], scores: &mut [f32]) {
    for (score, &keep) in scores.iter_mut().zip(mask) {
        let removed = keep.wrapping_sub(1);
        let bits = score.to_bits() & !removed | f32::NEG_INFINITY.to_bits() & removed;
        *score = f32::from_bits(bits);
    }
}
