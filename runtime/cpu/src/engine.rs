//! One program, ready to run.

use attnc_ir::{Compiled, Evaluator, Op, Program, Tensor};

use crate::Level;
use crate::attention::Attender;
use crate::code::{Code, Context, Shape};
use crate::elementwise::{self, Grid};
use crate::memory::Memory;
use crate::workers::Seats;

/// The rectangles of a tensor closure that a worker takes at a time.
const PIECES_IN_TASK: usize = 8;

/// The threads that share an operation.
pub trait Team {
    /// Calls `work(0)`, and at the same time `work(seat)` for as many other seats below `seats` as
    /// it has threads for. It returns when all those calls have, with a panic's message if any.
    fn run(&self, seats: usize, work: &(dyn Fn(usize) + Sync)) -> Result<(), String>;
}

/// Why a run failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Error {
    /// The tensors of an operation do not fit each other, which only a damaged module lets happen.
    Shapes(String),
    /// So many bytes of workspace could not be allocated.
    OutOfMemory(u64),
    /// The [`Team`] failed.
    Worker(String),
}

/// How much of an attention was skipped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tiles {
    /// The tiles that were never multiplied.
    pub skipped: u64,
    /// All tiles.
    pub all: u64,
}

/// A program's bytecode, workspace and scratch.
pub struct Engine {
    program: Program,
    level: Level,
    memory: Memory,
    evaluator: Evaluator,
    steps: Vec<Step>,
}

/// What an operation keeps between runs.
enum Step {
    Elementwise(Seats<Code>),
    Attention(Box<Attender>),
}

impl Engine {
    /// Prepares a program that verifies, for at most `workers` threads.
    pub fn new(compiled: &Compiled, workers: usize, level: Level) -> Engine {
        let program = &compiled.program;
        let steps = (program.ops.iter()).map(|op| Step::new(program, op, workers, level));
        Engine {
            program: program.clone(),
            level,
            memory: Memory::new(compiled),
            evaluator: Evaluator::default(),
            steps: steps.collect(),
        }
    }

    /// Sets the run-time sizes and the key split (0 lets the shapes decide), and unbinds every
    /// parameter.
    pub fn resize(&mut self, sizes: &[i64], splits: u32) -> Result<(), Error> {
        (self.memory).resize(&self.program, sizes, &mut self.evaluator)?;
        for step in &mut self.steps {
            if let Step::Attention(attender) = step {
                attender.splits = splits as usize;
            }
        }
        Ok(())
    }

    /// Says where a parameter's first element is, and its strides in elements.
    pub fn bind(&mut self, tensor: Tensor, address: *mut u8, strides: &[i64]) {
        self.memory.bind(tensor, address, strides);
    }

    /// Runs the operation at `index` in `Program::ops`. An attention gives its tile counts.
    ///
    /// # Safety
    /// Since the last [`Engine::resize`], every parameter is bound to memory that is still valid
    /// and aligned for each of its elements. What the program writes is writable, overlaps nothing
    /// and is used by nobody else, and nobody writes the rest.
    #[allow(unsafe_code)]
    pub unsafe fn run(&mut self, index: usize, team: &dyn Team) -> Result<Option<Tiles>, Error> {
        let (program, memory) = (&self.program, &self.memory);
        let context = Context {
            program,
            memory,
            level: self.level,
        };
        self.evaluator.forget();
        match (&program.ops[index], &mut self.steps[index]) {
            (Op::Attention(op), Step::Attention(attender)) => {
                return attender
                    .run(context, op, &mut self.evaluator, team)
                    .map(Some);
            }
            (Op::Map(map), Step::Elementwise(seats)) => {
                let grid = Grid::new(memory.stored(map.target).shape().iter().copied());
                let (pieces, step) = (grid.pieces(), PIECES_IN_TASK);
                seats.run(team, usize::MAX, pieces.div_ceil(step), |code, queue| {
                    let taken = queue.flat_map(|task| task * step..pieces.min((task + 1) * step));
                    elementwise::map(context, map, &grid, code, taken);
                })
            }
            (Op::Scatter(scatter), Step::Elementwise(seats)) => {
                let extents = scatter.shape.iter();
                let grid = Grid::new(extents.map(|&n| self.evaluator.int(program, memory, n)));
                seats.run(team, 1, 1, |code, _| {
                    elementwise::scatter(context, scatter, &grid, code)
                })
            }
            _ => unreachable!("each step was made from its operation"),
        }
        .map(|()| None)
    }
}

impl Step {
    fn new(program: &Program, op: &Op, workers: usize, level: Level) -> Step {
        let exprs = &program.exprs;
        match op {
            Op::Map(map) => {
                let rank = program.tensors[map.target].shape.len();
                let code = elementwise::compile(exprs, &[(map.value, Shape::Full)], rank);
                Step::Elementwise(Seats::new(workers, code))
            }
            Op::Scatter(scatter) => {
                Step::Elementwise(Seats::new(1, elementwise::compile_scatter(exprs, scatter)))
            }
            Op::Attention(op) => Step::Attention(Attender::new(program, op, workers, level).into()),
            Op::Merge(_) => unreachable!("an optimised program has no merge"),
        }
    }
}
