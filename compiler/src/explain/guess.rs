//! What can be said about a mask without the tensors that it reads.

use std::collections::{HashMap, HashSet};

use attnc_ir::{BinaryOp, Evaluator, Expr, Inputs, Op, Program, Scalar, SizesOnly};
use attnc_ir::{Tensor, TensorKind, Type, UnaryOp, Value, Var};

/// The least and the greatest that an integer can be. A condition is 0 or 1.
pub(super) type Bounds = [i64; 2];

/// Evaluates exactly where it can, and gives bounds where a value depends on run-time data.
pub(super) struct Guesser<'a> {
    world: World<'a>,
    evaluator: Evaluator,
    unknown: HashSet<Value>,
    /// The bounds of unknown values, since the last change of a variable.
    found: HashMap<Value, Bounds>,
}

/// The page table holds zeros, so every page is present. Any other tensor that is read is a
/// constant table or its summary.
struct World<'a> {
    program: &'a Program,
    sizes: &'a [i64],
    pages: Option<Tensor>,
}

impl<'a> Guesser<'a> {
    pub fn new(program: &'a Program, sizes: &'a [i64], mask: Value, pages: Option<Tensor>) -> Self {
        let world = World {
            program,
            sizes,
            pages,
        };
        let reads = |node: &Value| match program.exprs[*node] {
            Expr::Load(tensor, ..) => !world.is_table(tensor),
            // One of the mask's own could take any time here.
            Expr::Reduce(..) => true,
            _ => false,
        };
        let mut unknown = HashSet::new();
        if program.exprs.reachable([mask]).iter().any(reads) {
            let mut over_pages = HashSet::new();
            for (node, expr) in program.exprs.iter() {
                let inherits = |set: &HashSet<_>| expr.operands().iter().any(|x| set.contains(x));
                if matches!(*expr, Expr::Load(tensor, ..) if Some(tensor) == pages)
                    || inherits(&over_pages)
                {
                    over_pages.insert(node);
                }
                if inherits(&unknown) || (reads(&node) && !over_pages.contains(&node)) {
                    unknown.insert(node);
                }
            }
        }
        Guesser {
            world,
            evaluator: Evaluator::default(),
            unknown,
            found: HashMap::new(),
        }
    }

    pub fn set(&mut self, vars: &[(Var, i64)]) {
        self.found.clear();
        for &(var, value) in vars {
            self.evaluator.set_int(var, value);
        }
    }

    pub fn is_unknown(&self, value: Value) -> bool {
        self.unknown.contains(&value)
    }

    /// `value` is an integer or a condition.
    pub fn bounds(&mut self, value: Value) -> Bounds {
        let program = self.world.program;
        if !self.unknown.contains(&value) {
            return [self.evaluator.int(program, &self.world, value); 2];
        }
        if let Some(&found) = self.found.get(&value) {
            return found;
        }
        let is_condition = program.exprs.ty(value) == Type::Bool;
        let anything = match is_condition {
            true => [0, 1],
            false => [i64::MIN, i64::MAX],
        };
        let bounds = match program.exprs[value] {
            Expr::Unary(UnaryOp::Not, x) if is_condition => {
                let [low, high] = self.bounds(x);
                [1 - high, 1 - low]
            }
            Expr::Binary(op, operands) if program.exprs.ty(operands[0]) != Type::Float => {
                let [a, b] = operands.map(|x| self.bounds(x));
                binary(op, a, b, is_condition).unwrap_or(anything)
            }
            Expr::Select([condition, yes, no]) => match self.bounds(condition) {
                [1, 1] => self.bounds(yes),
                [0, 0] => self.bounds(no),
                _ => {
                    let [a, b] = [yes, no].map(|x| self.bounds(x));
                    [a[0].min(b[0]), a[1].max(b[1])]
                }
            },
            _ => anything,
        };
        self.found.insert(value, bounds);
        bounds
    }
}

fn binary(op: BinaryOp, a: Bounds, b: Bounds, is_condition: bool) -> Option<Bounds> {
    let each = |f: fn(i64, i64) -> i64| [f(a[0], b[0]), f(a[1], b[1])];
    Some(match op {
        BinaryOp::Min => each(i64::min),
        BinaryOp::Max => each(i64::max),
        BinaryOp::And if is_condition => each(i64::min),
        BinaryOp::Or if is_condition => each(i64::max),
        BinaryOp::Add => [a[0].checked_add(b[0])?, a[1].checked_add(b[1])?],
        BinaryOp::Sub => [a[0].checked_sub(b[1])?, a[1].checked_sub(b[0])?],
        BinaryOp::Lt => [a[1] < b[0], a[0] < b[1]].map(i64::from),
        BinaryOp::Le => [a[1] <= b[0], a[0] <= b[1]].map(i64::from),
        _ => return None,
    })
}

impl World<'_> {
    fn is_table(&self, tensor: Tensor) -> bool {
        matches!(self.program.tensors[tensor].kind, TensorKind::Table(_))
    }
}

impl Inputs for World<'_> {
    fn launch(&self, var: Var) -> i64 {
        SizesOnly(self.sizes).launch(var)
    }

    fn element(&self, tensor: Tensor, indices: &[i64]) -> Scalar {
        let summary = self.program.ops.iter().find_map(|op| match op {
            Op::Map(map) if map.target == tensor && Some(tensor) != self.pages => Some(map),
            _ => None,
        });
        let Some(map) = summary else {
            return self.program.tensors[tensor].dtype.ty().zero();
        };
        let mut evaluator = Evaluator::default();
        for (axis, &index) in (0..).zip(indices) {
            evaluator.set_int(Var::Index(axis), index);
        }
        evaluator.get(self.program, &SizesOnly(self.sizes), map.value)
    }
}
