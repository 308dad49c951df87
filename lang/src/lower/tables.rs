//! Lists in brackets: constant tables, and the positions that `scatter` writes to.

use std::rc::Rc;

use attnc_ir::{DType, MAX_RANK, Scalar, Tensor, TensorInfo, TensorKind, Type, Value};

use super::{Lowerer, Term, all};
use crate::diagnostic::Fallible;
use crate::syntax::ast::{Expr, ExprKind};
use crate::{Code, Diagnostic, Span};

#[derive(Debug)]
pub(super) struct Table {
    pub name: String,
    pub span: Span,
    pub shape: Vec<usize>,
    /// Row-major, as they were written.
    pub entries: Vec<Scalar>,
    /// `None` for a mix of bools and numbers, which only `dense` takes.
    dtype: Option<DType>,
}

/// One element of a list. A constant stays out of the program's arena, since there may be millions.
enum Element {
    Constant(Scalar),
    Other(Term),
}

impl Element {
    fn as_table(&self) -> Option<(&[usize], &[Scalar])> {
        match self {
            Element::Constant(scalar) => Some((&[], std::slice::from_ref(scalar))),
            Element::Other(Term::Table(table)) => Some((&table.shape, &table.entries)),
            Element::Other(_) => None,
        }
    }
}

impl<'a> Lowerer<'a> {
    pub(super) fn list(&mut self, exprs: &'a [Expr<'a>], span: Span) -> Fallible<Term> {
        let elements = all(exprs.iter().map(|expr| self.element(expr)))?;
        let Some(rows) = elements
            .iter()
            .map(Element::as_table)
            .collect::<Option<Vec<_>>>()
        else {
            let position = elements.into_iter().zip(exprs).map(|(element, expr)| {
                let term = match element {
                    Element::Constant(scalar) => self.exprs().constant(scalar).into(),
                    Element::Other(term) => term,
                };
                self.position_entry(&term, expr.span)
            });
            return Ok(Term::List(all(position)?.into()));
        };
        let (inner, first) = rows.first().copied().unwrap_or_default();
        if let Some(odd) = rows.iter().position(|row| row.0 != inner) {
            let describe = |shape: &[usize]| match shape {
                [] => "this is one entry".to_owned(),
                [length] => format!("this row has length {length}"),
                _ => format!("this has the shape {shape:?}"),
            };
            let error = Diagnostic::error(Code::Shape, "the rows have different lengths")
                .primary(exprs[odd].span, describe(rows[odd].0))
                .secondary(exprs[0].span, describe(inner));
            return self.fail(error.help("write every row out to the same length"));
        }
        if inner.len() == MAX_RANK {
            return self.too_many_axes(span);
        }
        self.spend_bytes(rows.len() * first.len() * size_of::<Scalar>(), span)?;
        let entries: Vec<_> = rows.iter().flat_map(|row| row.1).copied().collect();
        Ok(Term::Table(Rc::new(Table {
            name: "table".to_owned(),
            span,
            shape: [&[rows.len()], inner].concat(),
            dtype: common_dtype(&entries),
            entries,
        })))
    }

    fn element(&mut self, expr: &'a Expr<'a>) -> Fallible<Element> {
        if let ExprKind::Literal(scalar) = expr.kind {
            return Ok(Element::Constant(scalar));
        }
        Ok(match self.term(expr)? {
            Term::Scalar(operand) if self.is_constant(operand.value) => {
                Element::Constant(self.evaluate(operand.value, expr.span, "a table's entry")?)
            }
            term => Element::Other(term),
        })
    }

    fn position_entry(&mut self, term: &Term, span: Span) -> Fallible<Value> {
        match *term {
            Term::Scalar(operand) if self.ty(operand.value) == Type::Int => Ok(operand.value),
            _ => {
                let message = "a list holds constants, or the integers of a position";
                let error = Diagnostic::error(Code::Type, message)
                    .primary(span, format!("this is {}", self.describe(term)));
                self.fail(error.help("`as i32` truncates a float; `if` chooses at run time"))
            }
        }
    }

    /// The entries of a list of integers.
    pub(super) fn as_position(&mut self, term: &Term) -> Option<Vec<Value>> {
        match term {
            Term::List(values) => Some(values.to_vec()),
            Term::Table(table) => {
                let entries = table
                    .integers()
                    .filter(|_| table.entries.len() <= MAX_RANK)?;
                Some(entries.into_iter().map(|x| self.exprs().int(x)).collect())
            }
            Term::Scalar(_) | Term::Tensor(_) | Term::Pattern(_) => None,
        }
    }

    pub(super) fn table_dtype(&mut self, table: &Table) -> Fallible<DType> {
        table.dtype.ok_or_else(|| {
            let error = Diagnostic::error(Code::Type, "a table mixes bools and numbers");
            self.report(error.primary(table.span, "make every entry one or the other"))
        })
    }

    /// The tensor that holds a table in the program at hand.
    pub(super) fn table_tensor(&mut self, table: &Rc<Table>) -> Fallible<Tensor> {
        if let Some(&(tensor, _)) = self.unit.tables.get(&Rc::as_ptr(table)) {
            return Ok(tensor);
        }
        let dtype = self.table_dtype(table)?;
        let length = table.entries.len() * dtype.bytes();
        self.spend_bytes(length, table.span)?;
        let mut bytes = vec![0; length];
        for (index, &entry) in table.entries.iter().enumerate() {
            dtype.write(&mut bytes, index, entry);
        }
        let info = TensorInfo {
            name: table.name.clone(),
            dtype,
            shape: (table.shape.iter().map(|&n| self.exprs().int(n as i64))).collect(),
            kind: TensorKind::Table(bytes),
        };
        let tensor = self.add_tensor(info, table.span);
        (self.unit.tables).insert(Rc::as_ptr(table), (tensor, Rc::clone(table)));
        Ok(tensor)
    }
}

impl Table {
    /// The entries, if it is one row of integers.
    pub fn integers(&self) -> Option<Vec<i64>> {
        let fits = self.shape.len() == 1 && self.dtype.map(DType::ty) == Some(Type::Int);
        fits.then(|| self.entries.iter().map(|entry| entry.int()).collect())
    }
}

fn common_dtype(entries: &[Scalar]) -> Option<DType> {
    let mut dtypes = entries.iter().map(|entry| match *entry {
        Scalar::Bool(_) => DType::Bool,
        Scalar::Int(x) if i32::try_from(x).is_ok() => DType::I32,
        Scalar::Int(_) => DType::I64,
        Scalar::Float(_) => DType::F32,
    });
    let first = dtypes.next().unwrap_or(DType::I32);
    dtypes.try_fold(first, |all, next| match (all, next) {
        _ if all == next => Some(all),
        (DType::Bool, _) | (_, DType::Bool) => None,
        (DType::F32, _) | (_, DType::F32) => Some(DType::F32),
        _ => Some(DType::I64),
    })
}
