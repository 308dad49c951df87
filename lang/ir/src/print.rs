//! The IR as text for people. It is close to the language, but nothing parses it.

use std::collections::HashMap;
use std::fmt::{self, Write};

use crate::{Attention, BinaryOp, Expr, Keys, Op, Program, Queries, Scalar, Tensor, TensorKind};
use crate::{UnaryOp, Value, Var};

/// An expression that is used twice gets a name if its text is longer than this.
const LONGEST_REPEATED: usize = 20;
const ATOM: u8 = 10;
const PREFIX: u8 = 9;

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let bounded = self
            .sizes
            .values()
            .filter_map(|size| Some(format!("{} <= {}", size.name, size.max?)));
        match comma_separated(bounded).as_str() {
            "" => writeln!(f, "program {}", self.name)?,
            bounds => writeln!(f, "program {} where {bounds}", self.name)?,
        }
        for (tensor, info) in self.tensors.iter() {
            let ty = self.show_type(tensor);
            match &info.kind {
                TensorKind::Removed => {}
                TensorKind::View(view) => {
                    let at = view.indices.iter().map(|index| {
                        let terms = index.factors.iter().enumerate().filter(|term| *term.1 != 0);
                        let terms = terms.map(|(axis, &factor)| {
                            if factor == 1 {
                                format!("x{axis}")
                            } else {
                                format!("x{axis} * {factor}")
                            }
                        });
                        let mut terms: Vec<String> = terms.collect();
                        if terms.is_empty() || self.exprs.as_int(index.offset) != Some(0) {
                            terms.push(self.show(index.offset));
                        }
                        terms.join(" + ")
                    });
                    writeln!(
                        f,
                        "  view {}: {ty} = {}[{}]",
                        info.name,
                        self.tensors[view.base].name,
                        comma_separated(at)
                    )?;
                }
                kind => writeln!(f, "  {} {}: {ty}", kind.name(), info.name)?,
            }
        }
        for check in &self.checks {
            writeln!(f, "  check {}", self.show(check.condition))?;
        }
        for (position, op) in self.ops.iter().enumerate() {
            writeln!(f, "  {position}: {}", self.show_op(op))?;
            let fields = fields(op);
            let printer = Printer::new(self, fields.iter().map(|field| field.1));
            for definition in &printer.definitions {
                writeln!(f, "       {definition}")?;
            }
            for (name, value) in fields {
                writeln!(f, "       {name} = {}", printer.texts[&value].0)?;
            }
        }
        Ok(())
    }
}

impl Program {
    /// An expression on one line. Parts that it uses more than once are named `%0`, `%1` and so on.
    pub fn show(&self, value: Value) -> String {
        let printer = Printer::new(self, [value]);
        let text = &printer.texts[&value].0;
        if printer.definitions.is_empty() {
            text.clone()
        } else {
            format!("{{ {}; {text} }}", printer.definitions.join("; "))
        }
    }

    /// A tensor's element type and extents, as in `f16[B, 64]`.
    pub fn show_type(&self, tensor: Tensor) -> String {
        let info = &self.tensors[tensor];
        match comma_separated(info.shape.iter().map(|&extent| self.show(extent))).as_str() {
            "" => info.dtype.to_string(),
            extents => format!("{}[{extents}]", info.dtype),
        }
    }

    /// An operation's kind and tensors, without its expressions.
    pub fn show_op(&self, op: &Op) -> String {
        let names = |tensors: &[Tensor]| {
            comma_separated(
                tensors
                    .iter()
                    .map(|&tensor| self.tensors[tensor].name.clone()),
            )
        };
        let targets = names(&op.targets());
        match op {
            Op::Map(_) => format!("{targets} = closure"),
            Op::Scatter(scatter) => format!(
                "scatter into {targets} over [{}]",
                comma_separated(scatter.shape.iter().map(|&extent| self.show(extent)))
            ),
            Op::Merge(merge) => format!(
                "{targets} = merge({})",
                names(&merge.sides.map(<[Tensor; 2]>::from).concat())
            ),
            Op::Attention(attention) => {
                let mut text = format!(
                    "{targets} = attention({}",
                    names(&[attention.q, attention.k, attention.v])
                );
                let layout = format!("{:?}", attention.layout).to_lowercase();
                write!(text, ", layout = {layout}").expect("strings grow");
                for (option, tensor) in metadata(attention) {
                    write!(text, ", {option} = {}", names(&[tensor])).expect("strings grow");
                }
                text + ")"
            }
        }
    }
}

impl TensorKind {
    /// The kind, for people.
    pub fn name(&self) -> &'static str {
        match self {
            TensorKind::In => "in",
            TensorKind::Out => "out",
            TensorKind::InOut => "inout",
            TensorKind::Temporary => "temporary",
            TensorKind::Table(_) => "table",
            TensorKind::View(_) => "view",
            TensorKind::Removed => "removed",
        }
    }
}

fn metadata(attention: &Attention) -> impl Iterator<Item = (&'static str, Tensor)> {
    let queries = match attention.queries {
        Queries::Dense { len } => ("q_len", len),
        Queries::Packed { offsets } => ("q_offsets", Some(offsets)),
    };
    let (keys, table) = match attention.keys {
        Keys::Dense { len } => (("kv_len", len), None),
        Keys::Packed { offsets } => (("kv_offsets", Some(offsets)), None),
        Keys::Paged { table, len } => (("kv_len", len), Some(table)),
    };
    [queries, ("pages", table), keys]
        .into_iter()
        .filter_map(|(option, tensor)| Some((option, tensor?)))
}

/// An operation's expressions, by name.
fn fields(op: &Op) -> Vec<(String, Value)> {
    let mut fields = Vec::new();
    let mut add = |name: &str, value: Option<Value>| {
        fields.extend(value.map(|value| (name.to_owned(), value)))
    };
    match op {
        Op::Map(map) => add("value", Some(map.value)),
        Op::Scatter(scatter) => {
            add("value", Some(scatter.value));
            for (axis, &index) in scatter.position.iter().enumerate() {
                add(&format!("to[{axis}]"), Some(index));
            }
            add("guard", scatter.guard);
        }
        Op::Merge(_) => {}
        Op::Attention(op) => {
            for (name, value) in [("scale", op.scale), ("score", op.score), ("mask", op.mask)] {
                add(name, Some(value));
            }
            add("sink", op.sink);
            add("epilogue", op.epilogue);
            if let Some(folded) = &op.folded {
                add(
                    "q_start",
                    matches!(op.queries, Queries::Packed { .. }).then_some(folded.q_start),
                );
                add(
                    "kv_start",
                    matches!(op.keys, Keys::Packed { .. }).then_some(folded.kv_start),
                );
                add("page", folded.page);
                for (name, value) in [
                    ("q_len", folded.q_len),
                    ("kv_len", folded.kv_len),
                    ("first", folded.first),
                    ("end", folded.end),
                ] {
                    add(name, Some(value));
                }
                if let Some(tests) = folded.residual {
                    for (name, value) in [
                        ("residual", tests.element),
                        ("may", tests.may),
                        ("must", tests.must),
                        ("next", tests.next),
                    ] {
                        add(name, Some(value));
                    }
                }
            }
        }
    }
    fields
}

/// The texts of some expressions and of all their parts.
struct Printer<'a> {
    program: &'a Program,
    /// Each with the precedence of its outermost operator.
    texts: HashMap<Value, (String, u8)>,
    definitions: Vec<String>,
}

impl<'a> Printer<'a> {
    fn new(program: &'a Program, roots: impl IntoIterator<Item = Value>) -> Self {
        let roots: Vec<Value> = roots.into_iter().collect();
        let values = program.exprs.reachable(roots.iter().copied());
        let mut uses: HashMap<Value, usize> = HashMap::new();
        for &used in values
            .iter()
            .flat_map(|&value| program.exprs[value].operands())
            .chain(&roots)
        {
            *uses.entry(used).or_default() += 1;
        }
        let mut printer = Printer {
            program,
            texts: HashMap::new(),
            definitions: Vec::new(),
        };
        for value in values {
            let mut text = printer.node(&program.exprs[value]);
            if uses[&value] > 1 && text.0.len() > LONGEST_REPEATED {
                let name = format!("%{}", printer.definitions.len());
                printer.definitions.push(format!("{name} = {}", text.0));
                text = (name, ATOM);
            }
            printer.texts.insert(value, text);
        }
        printer
    }

    fn node(&self, expr: &Expr) -> (String, u8) {
        let all = || {
            comma_separated(
                expr.operands()
                    .iter()
                    .map(|&operand| self.operand(operand, 0)),
            )
        };
        let name = |tensor: Tensor| &self.program.tensors[tensor].name;
        let text = match *expr {
            Expr::Const(Scalar::Bool(x)) => x.to_string(),
            Expr::Const(Scalar::Int(x)) => x.to_string(),
            Expr::Const(Scalar::Float(x)) => format!("{x:?}"),
            Expr::Var(var) => self.var(var),
            Expr::Unary(UnaryOp::Neg, x) => return (format!("-{}", self.operand(x, ATOM)), PREFIX),
            Expr::Unary(UnaryOp::Not, x) => return (format!("!{}", self.operand(x, ATOM)), PREFIX),
            Expr::Unary(UnaryOp::ToFloat, _) => format!("float({})", all()),
            Expr::Unary(UnaryOp::ToInt, _) => format!("int({})", all()),
            Expr::Unary(UnaryOp::Round(dtype), _) => format!("{dtype}({})", all()),
            Expr::Unary(op, _) => format!("{}({})", lowercase(op), all()),
            Expr::Binary(op, [a, b]) => {
                match infix(op, self.program.exprs.ty(a) == crate::Type::Bool) {
                    Some((symbol, level)) => {
                        return (
                            format!(
                                "{} {symbol} {}",
                                self.operand(a, level),
                                self.operand(b, level + 1)
                            ),
                            level,
                        );
                    }
                    None => format!("{}({})", lowercase(op), all()),
                }
            }
            Expr::Select(parts) => {
                let [condition, a, b] = parts.map(|part| self.operand(part, 0));
                return (format!("if {condition} {{ {a} }} else {{ {b} }}"), 0);
            }
            Expr::Load(tensor, _, ref at) if at.is_empty() => name(tensor).clone(),
            Expr::Load(tensor, ..) => format!("{}[{}]", name(tensor), all()),
            Expr::Reduce(op, n, [count, term]) => {
                let function = if op == crate::ReduceOp::Sum {
                    "sum".to_owned()
                } else {
                    lowercase(op) + "of"
                };
                format!(
                    "{function}({}, |n{n}| {})",
                    self.operand(count, 0),
                    self.operand(term, 0)
                )
            }
            Expr::Entry(pattern, _) => format!("{pattern}[{}]", all()),
            Expr::Search(table, _) => format!("search({}, {})", name(table), all()),
        };
        (text, ATOM)
    }

    fn operand(&self, value: Value, level: u8) -> String {
        let (text, own) = &self.texts[&value];
        if *own < level {
            format!("({text})")
        } else {
            text.clone()
        }
    }

    fn var(&self, var: Var) -> String {
        let tensors = &self.program.tensors;
        let name = match var {
            Var::Size(size) => &self.program.sizes[size].name,
            Var::Stride(tensor, axis) => {
                return format!("stride({}, {axis})", tensors[tensor].name);
            }
            Var::Offset(tensor) => return format!("offset({})", tensors[tensor].name),
            Var::Index(axis) => return format!("x{axis}"),
            Var::Counter(n) => return format!("n{n}"),
            Var::Splits => "splits",
            Var::Batch => "b",
            Var::Head => "h",
            Var::Query => "i",
            Var::Key => "j",
            Var::Score => "s",
            Var::QLen => "q_len",
            Var::KvLen => "kv_len",
            Var::FirstHead => "h_first",
            Var::LastHead => "h_last",
            Var::FirstQuery => "i_first",
            Var::LastQuery => "i_last",
            Var::FirstKey => "j_first",
            Var::LastKey => "j_last",
            Var::Result => "result",
        };
        name.to_owned()
    }
}

/// An operator's symbol and precedence, unless it is written as a function.
fn infix(op: BinaryOp, logical: bool) -> Option<(&'static str, u8)> {
    Some(match op {
        BinaryOp::Or if logical => ("||", 0),
        BinaryOp::And if logical => ("&&", 1),
        BinaryOp::Eq => ("==", 2),
        BinaryOp::Ne => ("!=", 2),
        BinaryOp::Lt => ("<", 2),
        BinaryOp::Le => ("<=", 2),
        BinaryOp::Or => ("|", 3),
        BinaryOp::Xor => ("^", 4),
        BinaryOp::And => ("&", 5),
        BinaryOp::Shl => ("<<", 6),
        BinaryOp::Shr => (">>", 6),
        BinaryOp::Add => ("+", 7),
        BinaryOp::Sub => ("-", 7),
        BinaryOp::Mul => ("*", 8),
        BinaryOp::Div => ("/", 8),
        BinaryOp::Rem => ("%", 8),
        BinaryOp::Min | BinaryOp::Max | BinaryOp::Pow => return None,
    })
}

fn lowercase(name: impl fmt::Debug) -> String {
    format!("{name:?}").to_lowercase()
}

fn comma_separated(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}
