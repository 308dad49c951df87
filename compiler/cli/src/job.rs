//! What `run`, `bench` and `tune` share: a program, and arguments for it.

use std::path::PathBuf;

use attnc_compiler::internal as compiler;
use attnc_runtime::internal::{self, Arguments, Expected, Lengths, sizes};
use attnc_runtime::{Module, Options, Program};
use clap::{Args, ValueHint};

use crate::console::Console;
use crate::failure::{Result, listed, refuse, wrong_call};
use crate::options::{self, CompileOptions, GivenSize};
use crate::outputs::Outputs;
use crate::{module_file, tensor_file};

#[derive(Args)]
pub struct JobOptions {
    /// A source, or a module that `attnc compile` wrote
    #[arg(value_hint = ValueHint::FilePath)]
    pub file: PathBuf,
    /// Which program, if the file holds several
    #[arg(long, value_name = "NAME")]
    program: Option<String>,
    /// The `in` and `inout` tensors, by name; without it they are random
    #[arg(long, value_name = "IN.safetensors", value_hint = ValueHint::FilePath)]
    #[arg(help_heading = "Inputs")]
    inputs: Option<PathBuf>,
    /// A run-time size of the random inputs; the others get small values
    #[arg(long = "size", value_name = "NAME=N", value_parser = options::size)]
    #[arg(
        value_delimiter = ',',
        conflicts_with = "inputs",
        help_heading = "Inputs"
    )]
    sizes: Vec<GivenSize>,
    /// The seed of the random inputs
    #[arg(long, value_name = "N", default_value_t = 0)]
    #[arg(conflicts_with = "inputs", help_heading = "Inputs")]
    seed: u64,
    /// Gives an input one value for all elements, or one for each, as in len=100,0,37
    #[arg(long, value_name = "NAME=VALUES", value_parser = options::definition)]
    #[arg(help_heading = "Inputs")]
    set: Vec<(String, String)>,
    /// Splits each sequence's keys into so many parts, whatever the batch
    #[arg(long, value_name = "N", help_heading = "Running")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(attnc_ir::MAX_SPLITS)))]
    splits: Option<u32>,
    /// Refuses a bad length, offset or page by name, instead of clamping it
    #[arg(long, help_heading = "Running")]
    checked: bool,
    #[command(flatten)]
    pub compile: CompileOptions,
}

pub struct Job {
    pub program: Program,
    pub options: Options,
    pub arguments: Arguments,
    /// What the compiler made, unless the file is a module.
    pub compiled: Option<attnc_compiler::Module>,
    /// Every file that was read.
    files: Vec<PathBuf>,
}

impl JobOptions {
    pub fn load(&self, lengths: Lengths, console: Console) -> Result<Job> {
        // Budgets wait until the sizes are known.
        let unbudgeted = CompileOptions {
            max_buffer: None,
            max_memory: None,
            ..self.compile.clone()
        };
        let (module, compiled) = if module_file::is_module(&self.file) {
            (self.read_module()?, None)
        } else {
            let compiled = unbudgeted.compile(&self.file, &[], console)?;
            (Module::load(compiled.ptx().to_owned())?, Some(compiled))
        };
        let program = self.choose(&module)?;
        let ir = &internal::compiled(&program).program;
        let read = self.inputs.as_ref().map(|path| tensor_file::read(path, ir));
        let inputs = read.transpose()?;
        let sizes = match &inputs {
            Some(inputs) => sizes::of_inputs(ir, inputs),
            None => sizes::completed(ir, &self.sizes)?,
        };
        let named = sizes::named(ir, &sizes);
        if inputs.is_none() && named.iter().any(|size| !self.sizes.contains(size)) {
            console.note(format_args!("random inputs with {}", shown(&named)));
        }
        let options = self.runtime_options();
        let lent: Vec<_> = named
            .iter()
            .map(|size| (&*size.0, size.1 as usize))
            .collect();
        // This tests the bounds and the budgets before any output is allocated.
        if let Err(error) = program.workspace_bytes(&lent, &options) {
            let is_budget = matches!(error, attnc_runtime::Error::OverBudget { .. });
            if is_budget && compiled.is_some() && module.programs().len() == 1 {
                // The compiler can point at the buffer.
                compiler::with_sizes(self.compile.compiler(), named).compile_file(&self.file)?;
            }
            return Err(error.into());
        }
        let mut arguments = match inputs {
            Some(inputs) => Arguments::new(ir, sizes, inputs)?,
            None => Arguments::random(ir, sizes, self.seed, lengths)?,
        };
        for (name, values) in &self.set {
            arguments.set(name, values)?;
        }
        let loaded = compiled.iter().flat_map(|compiled| compiled.files());
        Ok(Job {
            files: loaded
                .chain([&self.file])
                .chain(&self.inputs)
                .cloned()
                .collect(),
            program,
            options,
            arguments,
            compiled,
        })
    }

    fn read_module(&self) -> Result<Module> {
        let (path, options) = (&self.file, &self.compile);
        if options.target.is_some() || options.schedule.is_some() || !options.defines.is_empty() {
            wrong_call!(
                "`{}` is compiled already: `--target`, `--schedule` and `-D` need its source",
                path.display()
            );
        }
        module_file::read(path)
    }

    fn choose(&self, module: &Module) -> Result<Program> {
        let mut programs: Vec<_> = module.programs().collect();
        match (&self.program, programs.len()) {
            (Some(name), _) => Ok(module.program(name)?),
            (None, 0) => refuse!("`{}` holds no program", self.file.display()),
            (None, 1) => Ok(programs.remove(0)),
            (None, _) => wrong_call!(
                "`{}` holds the programs {}: choose one with `--program`",
                self.file.display(),
                listed(programs.iter().map(Program::name))
            ),
        }
    }

    fn runtime_options(&self) -> Options {
        let mut options = Options::new()
            .splits(self.splits.unwrap_or(0))
            .checked(self.checked);
        if let Some(bytes) = self.compile.max_buffer {
            options = options.max_buffer(bytes);
        }
        if let Some(bytes) = self.compile.max_memory {
            options = options.max_memory(bytes);
        }
        options
    }
}

impl Job {
    /// The program as the front end made it if there is a source, else as the module has it.
    pub fn plainest(&self) -> &attnc_ir::Program {
        let mut raw = self.compiled.iter().flat_map(compiler::raw);
        let raw = raw.find(|raw| raw.name == self.program.name());
        raw.unwrap_or(&internal::compiled(&self.program).program)
    }

    pub fn sizes(&self) -> Vec<GivenSize> {
        sizes::named(self.plainest(), &self.arguments.sizes)
    }

    pub fn outputs(&self) -> Outputs {
        Outputs::sparing(&self.files)
    }

    /// Does `work`, which runs the program once. With `check`, it then gives each output's error
    /// as a share of the tolerance.
    pub fn checking<T>(
        &mut self,
        check: bool,
        work: impl FnOnce(&mut Job) -> Result<T>,
    ) -> Result<(T, Vec<(String, f64)>)> {
        // The run comes first, since it refuses bad arguments best, but it changes each `inout`.
        let before = check.then(|| self.arguments.clone());
        let outcome = work(self)?;
        let Some(before) = before else {
            return Ok((outcome, Vec::new()));
        };
        match Expected::from_reference(self.plainest(), &before)?.judge(&self.arguments) {
            Ok(shares) => Ok((outcome, shares)),
            Err(error) => refuse!("the result differs from the f64 reference: {error}"),
        }
    }
}

/// As `--size` takes them.
pub fn shown(sizes: &[GivenSize]) -> String {
    let sizes: Vec<_> = sizes
        .iter()
        .map(|(name, n)| format!("{name}={n}"))
        .collect();
    sizes.join(",")
}
