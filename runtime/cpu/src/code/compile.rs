//! From expressions to bytecode.

use std::collections::HashMap;

use attnc_ir::{BinaryOp, Captures, Expr, Exprs, ReduceOp, Type, Value, Var};

use super::{Action, Code, Instruction, Reduction, Register, Shape};
use crate::buffer::Buffer;
use crate::simd::{LINE, MAX_LANES};

impl Code {
    /// Compiles expressions, each of which is spread to at least the shape beside it. `shape_of`
    /// says how the caller will give each variable.
    pub fn new(exprs: &Exprs, roots: &[(Value, Shape)], shape_of: &dyn Fn(Var) -> Shape) -> Code {
        let mut compiler = Compiler {
            exprs,
            shape_of,
            scopes: vec![Scope::default()],
            variables: Vec::new(),
            bytes: 0,
        };
        let results = roots.iter().map(|&(root, least)| {
            let shape = compiler.value(root).shape | least;
            compiler.spread(root, shape)
        });
        Code {
            results: results.collect(),
            instructions: compiler.scopes.remove(0).instructions,
            variables: compiler.variables,
            registers: Buffer::new(compiler.bytes / 4),
            changed: Captures::NONE,
            extent: None,
        }
    }
}

struct Compiler<'a> {
    exprs: &'a Exprs,
    shape_of: &'a dyn Fn(Var) -> Shape,
    /// The top level, then each reduction that encloses the value at hand.
    scopes: Vec<Scope>,
    variables: Vec<(Var, Register)>,
    bytes: usize,
}

#[derive(Default)]
struct Scope {
    counter: Option<(Var, Register)>,
    instructions: Vec<Instruction>,
    values: HashMap<Value, Register>,
    spread: HashMap<(Register, Shape), Register>,
}

impl Compiler<'_> {
    /// Computes a value outside every reduction whose counter it does not use.
    fn value(&mut self, value: Value) -> Register {
        let counts = |scope: &Scope| {
            scope
                .counter
                .is_some_and(|(n, _)| self.exprs.uses(value, n))
        };
        let depth = self.scopes.iter().rposition(counts).unwrap_or(0);
        if let Some(&known) = self.scopes[depth].values.get(&value) {
            return known;
        }
        let deeper = self.scopes.split_off(depth + 1);
        let register = self.compute(value);
        self.scopes[depth].values.insert(value, register);
        self.scopes.extend(deeper);
        register
    }

    fn compute(&mut self, value: Value) -> Register {
        let exprs = self.exprs;
        let mut shape = Shape::Uniform;
        if !matches!(exprs[value], Expr::Reduce(..)) {
            for &operand in exprs[value].operands() {
                shape = shape | self.value(operand).shape;
            }
        }
        let action = match exprs[value] {
            Expr::Const(scalar) => Action::Constant(scalar),
            Expr::Var(var) if exprs.captures(value) == Captures::LAUNCH => Action::Launch(var),
            Expr::Var(var) => return self.variable(var, exprs.ty(value)),
            Expr::Unary(op, x) => Action::Unary(op, self.value(x)),
            Expr::Binary(op, [a, b]) => self.binary(op, a, b, shape),
            Expr::Select(operands) => Action::Select(operands.map(|x| self.spread(x, shape))),
            Expr::Load(tensor, _, ref indices) => {
                Action::Load(tensor, indices.iter().map(|&i| self.value(i)).collect())
            }
            Expr::Search(table, at) => Action::Search(table, at.map(|x| self.spread(x, shape))),
            Expr::Reduce(op, n, [count, term]) => return self.reduce(value, op, n, count, term),
            Expr::Entry(..) => unreachable!("an optimised program has no patterns"),
        };
        self.emit(value, shape, action)
    }

    fn variable(&mut self, var: Var, ty: Type) -> Register {
        if let Some((own, register)) = self.scope().counter
            && own == var
        {
            return register;
        }
        let register = self.allocate(ty, (self.shape_of)(var));
        self.variables.push((var, register));
        register
    }

    fn binary(&mut self, op: BinaryOp, a: Value, b: Value, shape: Shape) -> Action {
        let constant = self.exprs.as_int(b);
        let power = constant.filter(|&n| n > 0 && n.count_ones() == 1);
        match (op, power, constant) {
            (BinaryOp::Div, Some(n), _) => {
                Action::Bits(BinaryOp::Shr, self.value(a), n.ilog2().into())
            }
            (BinaryOp::Rem, Some(n), _) => Action::Bits(BinaryOp::And, self.value(a), n - 1),
            (BinaryOp::Shr, _, Some(n @ 0..64)) => Action::Bits(op, self.value(a), n),
            _ => Action::Binary(op, [a, b].map(|x| self.spread(x, shape))),
        }
    }

    fn reduce(&mut self, value: Value, op: ReduceOp, n: u8, count: Value, term: Value) -> Register {
        let count = self.value(count);
        let shape = self.varies(value);
        let along = match shape {
            Shape::Uniform | Shape::Outer => Shape::Inner,
            Shape::Inner | Shape::Full => Shape::Uniform,
        };
        let counter = self.allocate(Type::Int, along);
        self.scopes.push(Scope {
            counter: Some((Var::Counter(n), counter)),
            ..Scope::default()
        });
        let term = self.spread(term, shape | along);
        let body = self.scopes.remove(self.scopes.len() - 1).instructions;
        let reduction = Reduction {
            op,
            count,
            counter,
            body,
            term,
        };
        self.emit(value, shape, Action::Reduce(reduction))
    }

    /// The shape that a value will have, from its free variables.
    fn varies(&self, value: Value) -> Shape {
        let mut shape = Shape::Uniform;
        for node in self.exprs.reachable([value]) {
            if let Expr::Var(var) = self.exprs[node]
                && self.exprs.captures(node) != Captures::LAUNCH
                && self.exprs.uses(value, var)
            {
                let mut counters = self.scopes.iter().filter_map(|scope| scope.counter);
                let counter = counters.rfind(|(own, _)| *own == var);
                shape = shape | counter.map_or_else(|| (self.shape_of)(var), |(_, r)| r.shape);
            }
        }
        shape
    }

    /// A value in a shape that includes its own. The copy is made in the innermost scope, since a
    /// reduction may have an inner side of its own.
    fn spread(&mut self, value: Value, shape: Shape) -> Register {
        let source = self.value(value);
        if source.shape == shape {
            return source;
        }
        if let Some(&known) = self.scope().spread.get(&(source, shape)) {
            return known;
        }
        let register = self.emit(value, shape, Action::Spread(source));
        self.scope().spread.insert((source, shape), register);
        register
    }

    fn emit(&mut self, value: Value, shape: Shape, action: Action) -> Register {
        let result = self.allocate(self.exprs.ty(value), shape);
        let captures = self.exprs.captures(value);
        self.scope().instructions.push(Instruction {
            result,
            captures,
            action,
        });
        result
    }

    fn allocate(&mut self, ty: Type, shape: Shape) -> Register {
        let byte = self.bytes;
        let width = match ty {
            Type::Bool => 1,
            Type::Float => 4,
            Type::Int => 8,
        };
        // The spare lanes take whole vectors, and keep registers from sharing cache sets.
        self.bytes += ((shape.capacity() + MAX_LANES) * width).next_multiple_of(LINE);
        Register { byte, ty, shape }
    }

    fn scope(&mut self) -> &mut Scope {
        self.scopes.last_mut().expect("the top level stays")
    }
}
