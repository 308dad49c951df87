//! The explanation for a terminal.

use std::fmt::{self, Formatter};

use attnc_ir::{Attention, Expr, Op, Program, Scalar, Value, Var};

use super::survey::{Fate, Survey};
use super::{Explained, Explanation};
use crate::budget::Bytes;
use crate::passes::capture::accumulator;
use crate::passes::memory::{Buffer, Usage};

/// The rows and columns of a picture. A character is about twice as high as it is wide.
const PICTURE: [i64; 2] = [32, 64];
/// A longer expression is left to `--emit ir`.
const LONGEST_EXPRESSION: usize = 160;
/// With more operations, lifetimes are given as numbers alone.
const LONGEST_TIMELINE: usize = 40;

impl fmt::Display for Explanation<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        for (number, explained) in self.programs.iter().enumerate() {
            let gap = if number == 0 { "" } else { "\n" };
            writeln!(
                f,
                "{gap}program {} for {}",
                explained.program().name,
                self.module.manifest.target
            )?;
            explained.operations(f)?;
            explained.memory(f)?;
            explained.capture(f)?;
        }
        Ok(())
    }
}

impl Explained<'_> {
    fn operations(&self, f: &mut Formatter) -> fmt::Result {
        let program = self.program();
        writeln!(f, "\noperations")?;
        for (at, (op, survey)) in program.ops.iter().zip(&self.surveys).enumerate() {
            writeln!(f, "{at:>3}  {}", program.show_op(op))?;
            for line in survey.iter().flat_map(|survey| &survey.tile.description) {
                field(f, "schedule", line)?;
            }
            for launch in self
                .compiled
                .launch
                .launches
                .iter()
                .filter(|launch| launch.op == at)
            {
                let shared = Bytes(launch.shared_bytes.into());
                field(
                    f,
                    "kernel",
                    &format!(
                        "{}: {} threads, {shared} of shared memory",
                        launch.kernel, launch.threads
                    ),
                )?;
            }
            if let (Op::Attention(attention), Some(survey)) = (op, survey) {
                rules(f, program, attention)?;
                tiles(f, program, attention, survey)?;
            }
        }
        if !self.plan.notes.is_empty() {
            writeln!(f, "\nrewrites")?;
        }
        self.plan
            .notes
            .iter()
            .try_for_each(|note| writeln!(f, "  {note}"))
    }

    fn memory(&self, f: &mut Formatter) -> fmt::Result {
        let (program, usage) = (self.program(), &self.plan.usage);
        let sizes = program.sizes.iter().filter_map(|(size, info)| {
            let given = self.plan.sizes.iter().find(|given| given.0 == size);
            given
                .map(|given| format!("{} = {}", info.name, given.1))
                .or_else(|| Some(format!("{} <= {}", info.name, info.max?)))
        });
        match sizes.collect::<Vec<_>>().join(", ").as_str() {
            "" => writeln!(f, "\nmemory")?,
            sizes => writeln!(f, "\nmemory at {sizes}")?,
        }
        let heading = ["buffer", "kind", "type", "size", "used by"].map(String::from);
        table(
            f,
            &[heading]
                .into_iter()
                .chain(usage.buffers.iter().map(|buffer| self.row(buffer)))
                .collect::<Vec<_>>(),
        )?;
        let Usage {
            workspace_bytes,
            peak_bytes,
            readback_bytes,
            ..
        } = *usage;
        let totals = [
            ("workspace", workspace_bytes),
            ("peak", peak_bytes),
            ("read back", readback_bytes),
        ];
        writeln!(f)?;
        table(
            f,
            &totals.map(|(name, bytes)| [name.to_owned(), Bytes(bytes).to_string()]),
        )?;
        let mut unbounded: Vec<_> = usage
            .buffers
            .iter()
            .filter_map(|buffer| buffer.bytes.err())
            .collect();
        unbounded.sort();
        match unbounded.first().map(|&size| &program.sizes[size].name) {
            Some(name) => writeln!(
                f,
                "  These leave out what has no bound: give `--size {name}=...`, or add `where {name} <= ...`."
            ),
            None => Ok(()),
        }
    }

    fn row(&self, buffer: &Buffer) -> [String; 5] {
        let program = self.program();
        let info = &program.tensors[buffer.tensor];
        let kind = buffer
            .slot
            .map_or(info.kind.name().to_owned(), |slot| format!("slot {slot}"));
        let size = match buffer.bytes {
            Ok(bytes) => Bytes(bytes).to_string(),
            Err(size) => format!("grows with {}", program.sizes[size].name),
        };
        let lifetime = buffer
            .lifetime
            .as_ref()
            .map_or("nothing".to_owned(), |life| {
                let numbers = if life.start() == life.end() {
                    life.start().to_string()
                } else {
                    format!("{} to {}", life.start(), life.end())
                };
                let timeline: String = (0..program.ops.len())
                    .map(|at| if life.contains(&at) { '█' } else { '·' })
                    .collect();
                if (2..=LONGEST_TIMELINE).contains(&program.ops.len()) {
                    format!("{timeline} {numbers}")
                } else {
                    numbers
                }
            });
        let ty =
            Some(program.show_type(buffer.tensor)).filter(|ty| ty.len() <= LONGEST_EXPRESSION / 3);
        [
            info.name.clone(),
            kind,
            ty.unwrap_or(format!("{}[...]", info.dtype)),
            size,
            lifetime,
        ]
    }

    fn capture(&self, f: &mut Formatter) -> fmt::Result {
        let (capacities, names) = (self.capacities(), self.binding_names());
        let replay = accumulator(self.program()).map_or(
            "safe: it needs no new upload".to_owned(),
            |tensor| {
                format!(
                    "unsafe: `{}` is read and then written, so upload it again first",
                    self.program().tensors[tensor].name
                )
            },
        );
        let rows = [
            ("bindings", names.join(", ")),
            (
                "on the device",
                format!("{} in, {} out", capacities.inputs, capacities.outputs),
            ),
            ("read back", capacities.readbacks.to_string()),
            (
                "kernel arguments",
                format!("{} pointers and the launch parameters", names.len()),
            ),
            ("replay", replay),
        ];
        writeln!(f, "\ncapture")?;
        table(f, &rows.map(|(name, text)| [name.to_owned(), text]))
    }
}

fn rules(f: &mut Formatter, program: &Program, attention: &Attention) -> fmt::Result {
    let show = |value: Value| {
        Some(program.show(value))
            .filter(|text| text.len() <= LONGEST_EXPRESSION)
            .unwrap_or("(long: see `--emit ir`)".to_owned())
    };
    let folded = attention.folded.as_ref().expect("the program is optimised");
    field(f, "key range", &format!("from {}", show(folded.first)))?;
    field(f, "", &format!("to {}", show(folded.end)))?;
    let Some(tests) = folded.residual else {
        return field(f, "tile test", "none: the range is the whole mask");
    };
    field(f, "tile test", &show(tests.element))?;
    let nodes = program.exprs.reachable([tests.may, tests.must]).into_iter();
    let mut reads: Vec<&str> = nodes
        .filter_map(|node| match program.exprs[node] {
            Expr::Load(tensor, ..) | Expr::Search(tensor, _) => {
                Some(program.tensors[tensor].name.as_str())
            }
            _ => None,
        })
        .collect();
    reads.sort_unstable();
    reads.dedup();
    let method = match program.exprs.as_const(tests.may) {
        Some(Scalar::Bool(true)) => "by its elements, before its keys are loaded".to_owned(),
        _ if reads.is_empty() => "by the tile's corners".to_owned(),
        _ => format!("by the tile's corners and {}", reads.join(", ")),
    };
    let leaps = program.exprs[tests.next] != Expr::Var(Var::FirstKey);
    field(
        f,
        "",
        &(method
            + if leaps {
                "; the key loop leaps over gaps"
            } else {
                ""
            }),
    )
}

fn tiles(
    f: &mut Formatter,
    program: &Program,
    attention: &Attention,
    survey: &Survey,
) -> fmt::Result {
    let ([rows, columns], tile) = (survey.grid(), &survey.tile);
    let one_of_several = [Var::Batch, Var::Head]
        .iter()
        .any(|&var| program.exprs.uses(attention.mask, var));
    let which = if one_of_several {
        ", in the first head of the first sequence"
    } else {
        ""
    };
    field(
        f,
        "tiles",
        &format!(
            "{rows} x {columns} of {} x {}, for {} queries and {} keys{which}",
            tile.rows, tile.keys, survey.q_len, survey.kv_len
        ),
    )?;
    if rows == 0 || columns == 0 {
        return Ok(());
    }
    writeln!(f)?;
    for line in survey.picture(PICTURE) {
        writeln!(
            f,
            "{:16}{}",
            "",
            line.into_iter().map(symbol).collect::<String>()
        )?;
    }
    writeln!(f)?;
    for (fate, meaning) in Fate::LEGEND
        .into_iter()
        .filter(|entry| survey.share(entry.0) > 0.0)
    {
        writeln!(
            f,
            "{:16}{} {:6.2} %  {meaning}",
            "",
            symbol(fate),
            100.0 * survey.share(fate)
        )?;
    }
    if rows > PICTURE[0] || columns > PICTURE[1] {
        field(
            f,
            "",
            "A character stands for several tiles, and is partial if they differ.",
        )?;
    }
    if survey.sampled {
        field(
            f,
            "",
            "The picture and the shares come from a sample of the tiles.",
        )?;
    }
    Ok(())
}

fn symbol(fate: Fate) -> char {
    match fate {
        Fate::Full => '█',
        Fate::Partial => '▒',
        Fate::RunTime => '?',
        Fate::OutOfRange | Fate::Empty => '·',
    }
}

fn field(f: &mut Formatter, name: &str, text: &str) -> fmt::Result {
    writeln!(f, "     {name:11}{text}")
}

fn table<const N: usize>(f: &mut Formatter, rows: &[[String; N]]) -> fmt::Result {
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    });
    rows.iter().try_for_each(|row| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| cell.clone() + &" ".repeat(width - cell.chars().count()));
        writeln!(f, "  {}", cells.collect::<Vec<_>>().join("  ").trim_end())
    })
}
