//! From expressions to bytecode.

mod access;
mod guards;
mod reduce;
mod slots;

use std::collections::HashMap;

use attnc_ir::{BinaryOp, Captures, DType, Expr, Exprs, Program, Range, Ranges};
use attnc_ir::{Scalar, Tensor, Type, UnaryOp, Value, Var};

pub(crate) use self::access::Write;
use super::binary::is_costly;
use super::bytecode::{Action, Bytecode, Compute, Conversion, Import, Instruction, Locate};
use super::register::{CHUNK, Kind, Register, Shape};

/// The variables that the caller gives for each row, and for each column. One that is in both sets
/// has a value for each element, and any other has one for all.
#[derive(Clone, Copy, Default)]
pub(crate) struct Variables {
    pub outer: Captures,
    pub inner: Captures,
}

/// Makes one [`Bytecode`].
pub(crate) struct Compiler<'a> {
    program: &'a Program,
    exprs: &'a Exprs,
    ranges: Ranges,
    /// The tensor that the bytecode writes.
    target: Option<Tensor>,
    /// The top level, then each reduction that encloses the value at hand.
    scopes: Vec<Scope>,
    variables: Vec<(Var, Register)>,
    registers: Vec<RegisterInfo>,
    sides: usize,
}

struct RegisterInfo {
    bytes: usize,
    captures: Captures,
}

#[derive(Default)]
struct Scope {
    variables: Variables,
    counter: Option<(Var, Register)>,
    /// Present if the scope has a rectangle of its own.
    imports: Option<Vec<Import>>,
    instructions: Vec<Instruction>,
    values: HashMap<Value, Register>,
    conversions: HashMap<(Register, Conversion), Register>,
    sides: HashMap<(Shape, Locate), usize>,
}

impl Variables {
    pub fn new(outer: impl IntoIterator<Item = Var>, inner: impl IntoIterator<Item = Var>) -> Self {
        Variables {
            outer: Captures::vars(outer),
            inner: Captures::vars(inner),
        }
    }

    fn shape(self, captures: Captures) -> Shape {
        match [self.outer, self.inner].map(|side| side.intersects(captures)) {
            [false, false] => Shape::Uniform,
            [true, false] => Shape::Outer,
            [false, true] => Shape::Inner,
            [true, true] => Shape::Full,
        }
    }
}

impl<'a> Compiler<'a> {
    pub fn new(program: &'a Program, variables: Variables) -> Self {
        Compiler {
            program,
            exprs: &program.exprs,
            ranges: Ranges::new(program),
            target: None,
            scopes: vec![Scope {
                variables,
                ..Scope::default()
            }],
            variables: Vec::new(),
            registers: Vec::new(),
            sides: 0,
        }
    }

    /// Promises that each `Var::Index` is within `shape`.
    pub fn indexed_by(mut self, shape: &[Value]) -> Self {
        self.ranges.assume_indices(self.exprs, shape);
        self
    }

    /// Compiles expressions, each of which is broadcast to at least the shape beside it. A result
    /// is `f32`, `i64`, or for a boolean an `i32` that is 0 or 1.
    pub fn results(mut self, roots: &[(Value, Shape)]) -> Bytecode {
        let mut results = Vec::new();
        for &(root, min_shape) in roots {
            let mut register = self.scaled_tanh(root).unwrap_or_else(|| self.value(root));
            if self.exprs.ty(root) == Type::Int {
                register = self.widen(register, Kind::I64);
            }
            results.push(self.broadcast(register, register.shape | min_shape));
        }
        self.finish(results)
    }

    fn finish(mut self, results: Vec<Register>) -> Bytecode {
        let mut instructions = self.scopes.remove(0).instructions;
        guards::assign(&mut instructions, &results);
        let bytes: Vec<_> = self.registers.iter().map(|info| info.bytes).collect();
        let slots = slots::assign(&instructions, &results, &bytes);
        Bytecode {
            instructions: instructions.into(),
            variables: self.variables.into(),
            results: results.into(),
            slot_of: slots.of_register.into(),
            slot_bytes: slots.bytes.into(),
            sides: self.sides,
        }
    }

    /// Computes a value outside every reduction whose counter it does not use.
    fn value(&mut self, value: Value) -> Register {
        let depth = self.depth_of(self.exprs.captures(value));
        let innermost = self.scopes.len() - 1;
        let register = self.at_depth(depth, |this| {
            if let Some(&known) = this.scope().values.get(&value) {
                return known;
            }
            let register = this.compute(value);
            this.scope().values.insert(value, register);
            register
        });
        let import = |register, inner| self.at_depth(inner, |this| this.import(register));
        (depth + 1..innermost + 1).fold(register, import)
    }

    fn compute(&mut self, value: Value) -> Register {
        let exprs = self.exprs;
        let captures = exprs.captures(value);
        let shape = self.shape_of(value);
        let mut kind = self.least_kind(value);
        let compute = match exprs[value] {
            Expr::Const(scalar) => Compute::Constant(scalar),
            Expr::Var(var) if captures == Captures::LAUNCH => Compute::Launch(var),
            Expr::Var(var) => return self.variable(var, kind),
            Expr::Unary(UnaryOp::Round(DType::Bool), x) => return self.value(x),
            Expr::Unary(UnaryOp::Not, x) if exprs.ty(x) == Type::Bool => {
                let operands = [self.value(x), self.constant(1)];
                return self.binary(value, BinaryOp::Xor, operands);
            }
            Expr::Unary(UnaryOp::Mix, x) => {
                kind = Kind::I32;
                Compute::Unary(UnaryOp::Mix, self.value(x))
            }
            Expr::Unary(UnaryOp::Tanh, x) => self.tanh(x, 1.0),
            Expr::Unary(op, x) => {
                let mut operand = self.value(x);
                if exprs.ty(x) == exprs.ty(value) {
                    operand = self.widen(operand, kind);
                    kind = operand.kind;
                }
                Compute::Unary(op, operand)
            }
            Expr::Binary(op, [a, b]) => {
                let a = self.value(a);
                let (op, b) = self.without_division(op, b);
                return self.binary(value, op, [a, b]);
            }
            Expr::Select([condition, yes, no]) => {
                let condition = self.value(condition);
                if [exprs.as_int(yes), exprs.as_int(no)] == [Some(1), Some(0)] {
                    return condition;
                }
                let choices = [self.value(yes), self.value(no)];
                kind = choices[0].kind.max(choices[1].kind);
                let [yes, no] = choices.map(|x| self.widen(x, kind));
                Compute::Select([condition, yes, no].map(|x| self.in_chunks(x, shape)))
            }
            Expr::Load(tensor, dtype, ref indices) => {
                kind = kind_of_element(dtype);
                Compute::Load(self.read(tensor, indices, shape))
            }
            Expr::Search(table, operands) => {
                kind = Kind::I64;
                let operands = operands.map(|x| {
                    let own = self.value(x);
                    let wide = self.widen(own, kind);
                    self.broadcast(wide, shape)
                });
                Compute::Search(table, operands)
            }
            Expr::Reduce(op, n, [count, term]) => return self.reduce(value, op, n, count, term),
            Expr::Entry(..) => unreachable!("an optimised program has no patterns"),
        };
        self.emit(kind, shape, captures, compute)
    }

    /// A soft cap in one instruction. Elsewhere than in a result, others might need the bare `tanh`.
    fn scaled_tanh(&mut self, root: Value) -> Option<Register> {
        let (tanh, factor) = self.as_multiple(root)?;
        let Expr::Unary(UnaryOp::Tanh, x) = self.exprs[tanh] else {
            return None;
        };
        let compute = self.tanh(x, factor);
        let shape = self.shape_of(root);
        Some(self.emit(Kind::F32, shape, self.exprs.captures(root), compute))
    }

    /// `tanh` never magnifies an error, so it may multiply by a divisor's reciprocal.
    fn tanh(&mut self, x: Value, outer: f32) -> Compute {
        let as_quotient = || match self.exprs[x] {
            Expr::Binary(BinaryOp::Div, [dividend, divisor]) => {
                let reciprocal = self.exprs.as_const(divisor)?.float().recip();
                reciprocal.is_normal().then_some((dividend, reciprocal))
            }
            _ => None,
        };
        let (x, inner) = self.as_multiple(x).or_else(as_quotient).unwrap_or((x, 1.0));
        Compute::Tanh([inner, outer], self.value(x))
    }

    /// A float times a constant.
    fn as_multiple(&self, value: Value) -> Option<(Value, f32)> {
        let Expr::Binary(BinaryOp::Mul, [a, b]) = self.exprs[value] else {
            return None;
        };
        let split = |[x, factor]: [Value; 2]| match self.exprs.as_const(factor)? {
            Scalar::Float(factor) => Some((x, factor)),
            _ => None,
        };
        split([a, b]).or(split([b, a]))
    }

    fn variable(&mut self, var: Var, kind: Kind) -> Register {
        let scope = self.scopes.last().expect("the top level stays");
        let mut known = scope.counter.iter().chain(&self.variables);
        if let Some(&(_, register)) = known.find(|(own, _)| *own == var) {
            return register;
        }
        let captures = Captures::var(var);
        let shape = scope.variables.shape(captures);
        let register = self.allocate(kind, shape, captures);
        self.variables.push((var, register));
        register
    }

    fn constant(&mut self, x: i64) -> Register {
        let kind = kind_of_range(Range::new(x, x));
        let compute = Compute::Constant(Scalar::Int(x));
        self.at_depth(0, |this| {
            this.emit(kind, Shape::Uniform, Captures::NONE, compute)
        })
    }

    /// An operator and its second operand, where division by a power of two has become a shift.
    fn without_division(&mut self, op: BinaryOp, b: Value) -> (BinaryOp, Register) {
        let power_of_two = (self.exprs.as_int(b)).filter(|&n| n > 0 && n.count_ones() == 1);
        match (op, power_of_two) {
            (BinaryOp::Div, Some(n)) => (BinaryOp::Shr, self.constant(n.ilog2().into())),
            (BinaryOp::Rem, Some(n)) => (BinaryOp::And, self.constant(n - 1)),
            _ => (op, self.value(b)),
        }
    }

    /// Integers are computed in 32 bits if the operands and the result all fit.
    fn binary(&mut self, value: Value, op: BinaryOp, operands: [Register; 2]) -> Register {
        let shape = self.shape_of(value);
        let own_kind = self.least_kind(value);
        let operand_kind = own_kind.max(operands[0].kind).max(operands[1].kind);
        let [a, b] = operands.map(|x| self.widen(x, operand_kind));
        let ty = self.exprs.ty(value);
        let compute = if is_costly(op, ty) {
            let keeps_divisor = ty == Type::Int && b.shape == Shape::Uniform;
            let b_shape = if keeps_divisor { b.shape } else { shape };
            Compute::Costly(op, [self.broadcast(a, shape), self.broadcast(b, b_shape)])
        } else {
            Compute::Cheap(op, [a, b].map(|x| self.in_chunks(x, shape)))
        };
        let kind = if ty == Type::Bool {
            Kind::I32
        } else {
            operand_kind
        };
        self.emit(kind, shape, self.exprs.captures(value), compute)
    }

    /// The narrowest register that holds a value.
    fn least_kind(&mut self, value: Value) -> Kind {
        match self.exprs.ty(value) {
            Type::Float => Kind::F32,
            Type::Bool => Kind::I32,
            Type::Int => kind_of_range(self.ranges.of(self.exprs, value)),
        }
    }

    fn shape_of(&mut self, value: Value) -> Shape {
        let captures = self.exprs.captures(value);
        self.scope().variables.shape(captures)
    }

    fn widen(&mut self, x: Register, kind: Kind) -> Register {
        if (x.kind, kind) == (Kind::I32, Kind::I64) {
            self.convert(x, Conversion::Widen)
        } else {
            x
        }
    }

    fn broadcast(&mut self, x: Register, shape: Shape) -> Register {
        if x.shape == shape {
            x
        } else {
            self.convert(x, Conversion::Broadcast(shape))
        }
    }

    /// An operand as a cheap operator with a result of `shape` takes it.
    fn in_chunks(&mut self, x: Register, shape: Shape) -> Register {
        if x.shape == shape || x.shape == Shape::Inner {
            x
        } else {
            self.convert(x, Conversion::Splat)
        }
    }

    fn convert(&mut self, x: Register, conversion: Conversion) -> Register {
        let (kind, shape) = match conversion {
            Conversion::Widen => (Kind::I64, x.shape),
            Conversion::Broadcast(shape) => (x.kind, shape),
            Conversion::Splat => (x.kind, x.shape),
        };
        let captures = self.registers[x.number].captures;
        self.hoisted(captures, shape, |this| {
            if let Some(&known) = this.scope().conversions.get(&(x, conversion)) {
                return known;
            }
            let result = this.emit(kind, shape, captures, Compute::Convert(conversion, x));
            if conversion == Conversion::Splat {
                this.registers[result.number].bytes = shape.capacity() * CHUNK * kind.bytes();
            }
            this.scope().conversions.insert((x, conversion), result);
            result
        })
    }

    /// Emits instructions in the outermost scope that has their variables and their rectangle.
    fn hoisted<R>(
        &mut self,
        captures: Captures,
        shape: Shape,
        emit: impl FnOnce(&mut Self) -> R,
    ) -> R {
        let rectangle = (self.scopes.iter()).rposition(|scope| scope.imports.is_some());
        let rectangle = rectangle.filter(|_| shape != Shape::Uniform).unwrap_or(0);
        self.at_depth(self.depth_of(captures).max(rectangle), emit)
    }

    /// The innermost scope whose counter is among some variables.
    fn depth_of(&self, captures: Captures) -> usize {
        let is_used = |(counter, _)| captures.intersects(Captures::var(counter));
        let mut scopes = self.scopes.iter();
        let depth = scopes.rposition(|scope| scope.counter.is_some_and(is_used));
        depth.unwrap_or(0)
    }

    fn at_depth<R>(&mut self, depth: usize, emit: impl FnOnce(&mut Self) -> R) -> R {
        let deeper = self.scopes.split_off(depth + 1);
        let result = emit(self);
        self.scopes.extend(deeper);
        result
    }

    fn emit(&mut self, kind: Kind, shape: Shape, captures: Captures, compute: Compute) -> Register {
        let result = self.allocate(kind, shape, captures);
        self.push(shape, captures, Action::Compute(result, compute));
        result
    }

    fn push(&mut self, shape: Shape, captures: Captures, action: Action) {
        self.scope().instructions.push(Instruction {
            shape,
            captures,
            guard: None,
            action,
        });
    }

    fn allocate(&mut self, kind: Kind, shape: Shape, captures: Captures) -> Register {
        let number = self.registers.len();
        let bytes = shape.room() * kind.bytes();
        self.registers.push(RegisterInfo { bytes, captures });
        Register {
            number,
            kind,
            shape,
        }
    }

    fn scope(&mut self) -> &mut Scope {
        self.scopes.last_mut().expect("the top level stays")
    }
}

fn kind_of_range(range: Range) -> Kind {
    if range.within(Range::I32) {
        Kind::I32
    } else {
        Kind::I64
    }
}

/// The register that a load of this type fills.
fn kind_of_element(dtype: DType) -> Kind {
    match dtype.ty() {
        Type::Float => Kind::F32,
        Type::Bool | Type::Int => kind_of_range(Range::of(dtype)),
    }
}
