//! PTX text, and the outline of a kernel.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use super::memory::{POINTER, SHARED_MEMORY, TENSOR_MAP, WORDS};
use super::value::{Class, Register};
use super::{Instruction, Kernel, Operand, Scope, Statement};
use crate::Target;

/// What precedes a module's kernels. PTX 8.0 has all that they use, and runs on drivers from r525.
pub(crate) fn preamble(target: Target) -> String {
    format!(
        "\n.version 8.0\n.target {target}\n.address_size 64\n\n.extern .shared .align 1024 .b8 {SHARED_MEMORY}[];\n"
    )
}

/// A kernel's name, parameters and block size.
pub(crate) struct Signature {
    pub name: String,
    pub pointers: usize,
    pub tensor_maps: usize,
    pub words: usize,
    pub threads: usize,
}

/// A finished kernel. It displays as PTX.
pub(crate) struct Entry {
    signature: Signature,
    body: Scope,
}

impl Kernel {
    pub fn finish(self, signature: Signature) -> Entry {
        self.exit();
        let body = self
            .open
            .into_inner()
            .pop()
            .expect("the outermost scope stays open");
        Entry { signature, body }
    }
}

impl Entry {
    /// The titled scopes, each with its count of the instructions that shape a kernel.
    pub fn outline(&self) -> String {
        let mut text = String::new();
        self.body.outline(
            &format!(
                "{} ({} threads)",
                self.signature.name, self.signature.threads
            ),
            0,
            &mut text,
        );
        text
    }
}

impl Scope {
    fn outline(&self, title: &str, depth: usize, text: &mut String) {
        let (mut counts, mut titled) = (BTreeMap::new(), Vec::new());
        self.survey(&mut counts, &mut titled);
        let counts: Vec<_> = counts
            .iter()
            .map(|(name, count)| format!("{count} {name}"))
            .collect();
        let separator = if counts.is_empty() { "" } else { ": " };
        *text += &format!(
            "{}{title}{separator}{}\n",
            "  ".repeat(depth),
            counts.join(", ")
        );
        titled
            .iter()
            .for_each(|scope| scope.outline(scope.title, depth + 1, text));
    }

    fn survey<'a>(&'a self, counts: &mut BTreeMap<&str, usize>, titled: &mut Vec<&'a Scope>) {
        const NOTABLE: [&str; 14] = [
            "barrier",
            "cp.async.bulk",
            "cp.async.ca",
            "cp.async.cg",
            "ex2",
            "ld.global",
            "ld.shared",
            "ldmatrix",
            "mbarrier",
            "mma",
            "shfl",
            "st.global",
            "st.shared",
            "wgmma.mma_async",
        ];
        for statement in &self.body {
            match statement {
                Statement::Instruction(Instruction { opcode, .. }) => {
                    if let Some(name) = NOTABLE.iter().find(|name| opcode.starts_with(*name)) {
                        *counts.entry(name).or_default() += 1;
                    }
                }
                Statement::Scope(scope) if scope.title.is_empty() => scope.survey(counts, titled),
                Statement::Scope(scope) => titled.push(scope),
                Statement::Label(_) => {}
            }
        }
    }
}

impl Display for Entry {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Signature {
            name,
            pointers,
            tensor_maps,
            words,
            threads,
        } = &self.signature;
        writeln!(f, "\n.visible .entry {name}(")?;
        (0..*pointers)
            .try_for_each(|n| writeln!(f, "\t.param .u64 {},", Operand::Parameter(POINTER, n)))?;
        (0..*tensor_maps).try_for_each(|n| {
            writeln!(
                f,
                "\t.param .align 64 .b8 {}[128],",
                Operand::Parameter(TENSOR_MAP, n)
            )
        })?;
        writeln!(f, "\t.param .align 8 .b8 {WORDS}[{}]\n)", 8 * words)?;
        // Without both directives ptxas ignores `setmaxnreg`.
        write!(f, ".maxntid {threads}\n.minnctapersm 1\n{}", self.body)
    }
}

impl Display for Scope {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let depth = self.id.depth;
        let indent = "\t".repeat(depth as usize);
        let comment = if self.title.is_empty() { "" } else { " // " };
        writeln!(f, "{indent}{{{comment}{}", self.title)?;
        for (class, count) in Class::ALL
            .into_iter()
            .zip(self.registers)
            .filter(|&(_, count)| count > 0)
        {
            let (kind, prefix) = class.spelling();
            writeln!(f, "{indent}\t.reg .{kind} %{prefix}{depth}_<{count}>;")?;
        }
        for statement in &self.body {
            match statement {
                Statement::Instruction(instruction) => writeln!(f, "{indent}\t{instruction};")?,
                Statement::Label(label) => writeln!(f, "{indent}{label}:")?,
                Statement::Scope(scope) => scope.fmt(f)?,
            }
        }
        writeln!(f, "{indent}}}")
    }
}

impl Display for Instruction {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        if let Some(guard) = &self.guard {
            write!(f, "@{guard} ")?;
        }
        f.write_str(&self.opcode)?;
        list(
            f,
            if self.operands.is_empty() { "" } else { " " },
            &self.operands,
            "",
        )
    }
}

impl Display for Operand {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Operand::Register(Register {
                scope,
                class,
                number,
            }) => {
                write!(f, "%{}{}_{number}", class.spelling().1, scope.depth)
            }
            Operand::Not(register) => write!(f, "!{}", Operand::Register(*register)),
            // Its magnitude is no signed literal.
            Operand::Int(i64::MIN) => write!(f, "{:#x}", i64::MIN),
            Operand::Int(x) => write!(f, "{x}"),
            Operand::Float(bits) => write!(f, "0f{bits:08X}"),
            Operand::Name(name) => f.write_str(name),
            Operand::Parameter(prefix, position) => write!(f, "{prefix}{position}"),
            Operand::Label { depth, number } => write!(f, "$L{depth}_{number}"),
            Operand::Vector(parts) => list(f, "{", parts, "}"),
            Operand::Address(base, 0) => write!(f, "[{base}]"),
            Operand::Address(base, offset) => write!(f, "[{base}+{offset}]"),
            Operand::Tensor(parts) => list(f, "[", parts, "]"),
        }
    }
}

impl Class {
    /// Its type, and the prefix of its registers' names.
    fn spelling(self) -> (&'static str, &'static str) {
        match self {
            Class::Predicate => ("pred", "p"),
            Class::Half => ("b16", "h"),
            Class::Word => ("b32", "r"),
            Class::Wide => ("b64", "d"),
        }
    }
}

fn list(f: &mut Formatter, open: &str, parts: &[Operand], close: &str) -> fmt::Result {
    f.write_str(open)?;
    for (position, part) in parts.iter().enumerate() {
        f.write_str(if position == 0 { "" } else { ", " })?;
        part.fmt(f)?;
    }
    f.write_str(close)
}
