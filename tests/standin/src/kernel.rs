//! Modules, functions and launches.

use attnc_sim::{Entry, ErrorKind, Module, Options};

use crate::device::DEFAULT_SHARED;
use crate::driver::{Driver, Handle, create, destroy};
use crate::graph::Work;
use crate::pointers::{Array, Host, Out, Text};
use crate::status::*;

/// `CUjit_option`.
const INFO_LOG: u32 = 3;
const ERROR_LOG: u32 = 5;
/// `CUfunction_attribute`.
const MAX_THREADS: u32 = 0;
const STATIC_SHARED: u32 = 1;
const LOCAL_BYTES: u32 = 3;
const REGISTERS: u32 = 4;
const PTX_TARGET: u32 = 5;
const BINARY_TARGET: u32 = 6;
const MAX_DYNAMIC_SHARED: u32 = 8;
const CARVEOUT: u32 = 9;

pub struct Function {
    module: Handle,
    entry: usize,
    max_dynamic_shared: u32,
}

#[derive(Clone)]
pub struct Launch {
    function: Handle,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    args: Vec<Vec<u8>>,
}

impl Driver {
    pub fn load_module(&mut self, out: Out<Handle>, text: Text) -> Result {
        self.forbid_in_any_capture()?;
        let module = self.compile(&text.get()?).map_err(|(status, _)| status)?;
        create(&mut self.context.modules, out, module)
    }

    pub fn load_module_with_options(
        &mut self,
        out: Out<Handle>,
        text: Text,
        count: u32,
        options: Array<u32>,
        values: Array<Host>,
    ) -> Result {
        self.forbid_in_any_capture()?;
        let compiled = self.compile(&text.get()?);
        let (options, given) = (
            options.get(count as usize)?,
            values.get(count as usize)?.to_vec(),
        );
        let error = compiled.as_ref().err().map_or("", |(_, log)| log);
        for (log, text) in [(INFO_LOG, ""), (ERROR_LOG, error)] {
            // Each log's size is the next option's number.
            if let [Some(buffer), Some(size)] =
                [log, log + 1].map(|wanted| options.iter().position(|&option| option == wanted))
            {
                let written =
                    given[buffer].write_text(text, given[size].address() as u32 as usize)?;
                values.set(size, Host::from_integer(written));
            }
        }
        create(
            &mut self.context.modules,
            out,
            compiled.map_err(|(status, _)| status)?,
        )
    }

    /// A module, or a status with its log.
    fn compile(&self, text: &str) -> std::result::Result<Module, (Status, String)> {
        let module = Module::parse(text).map_err(|error| (INVALID_PTX, error.to_string()))?;
        let (version, newest) = (module.version(), self.settings.newest_ptx());
        if version > newest {
            let log = format!(
                "unsupported .version {}.{}; the newest is {}.{}",
                version.0, version.1, newest.0, newest.1
            );
            return Err((UNSUPPORTED_PTX_VERSION, log));
        }
        let (target, capability) = (module.target(), self.settings.capability as u32);
        if target.sm > capability || target.specific && target.sm != capability {
            return Err((
                INVALID_PTX,
                format!("PTX for {target} cannot be compiled for sm_{capability}"),
            ));
        }
        Ok(module)
    }

    pub fn unload_module(&mut self, module: Handle) -> Result {
        self.check_current()?;
        self.forbid_in_any_capture()?;
        self.context
            .functions
            .retain(|_, function| function.module != module);
        destroy(&mut self.context.modules, module)
    }

    pub fn function(&mut self, out: Out<Handle>, module: Handle, name: Text) -> Result {
        let (entries, name) = (
            self.context
                .modules
                .get(&module)
                .ok_or(INVALID_HANDLE)?
                .entries(),
            name.get()?,
        );
        let entry = entries
            .iter()
            .position(|entry| entry.name() == name)
            .ok_or(NOT_FOUND)?;
        let functions = &mut self.context.functions;
        if let Some((&handle, _)) = functions
            .iter()
            .find(|(_, known)| (known.module, known.entry) == (module, entry))
        {
            return out.put(handle);
        }
        let max_dynamic_shared =
            DEFAULT_SHARED.saturating_sub(entries[entry].static_shared_bytes());
        create(
            functions,
            out,
            Function {
                module,
                entry,
                max_dynamic_shared,
            },
        )
    }

    fn resolve(&self, function: Handle) -> Result<(&Function, &Module, &Entry)> {
        let function = self
            .context
            .functions
            .get(&function)
            .ok_or(INVALID_HANDLE)?;
        let module = &self.context.modules[&function.module];
        Ok((function, module, &module.entries()[function.entry]))
    }

    pub fn function_attribute(&self, out: Out<i32>, attribute: u32, function: Handle) -> Result {
        let (function, module, entry) = self.resolve(function)?;
        let value = match attribute {
            MAX_THREADS => entry.max_threads(),
            STATIC_SHARED => entry.static_shared_bytes(),
            LOCAL_BYTES => 0,
            // Nothing allocates registers here, so this is the most that the directives allow.
            REGISTERS => entry
                .registers()
                .unwrap_or((65_536 / entry.max_threads()).min(255)),
            PTX_TARGET => module.target().sm,
            BINARY_TARGET => self.settings.capability as u32,
            MAX_DYNAMIC_SHARED => function.max_dynamic_shared,
            _ => return Err(INVALID_VALUE),
        };
        out.put(value as i32)
    }

    pub fn set_function_attribute(
        &mut self,
        function: Handle,
        attribute: u32,
        value: i32,
    ) -> Result {
        let most = self
            .settings
            .shared_per_block()
            .saturating_sub(self.resolve(function)?.2.static_shared_bytes());
        if attribute == CARVEOUT {
            return ensure((-1..=100).contains(&value), INVALID_VALUE);
        }
        ensure(
            attribute == MAX_DYNAMIC_SHARED && (0..=most as i32).contains(&value),
            INVALID_VALUE,
        )?;
        self.context
            .functions
            .entry(function)
            .and_modify(|function| function.max_dynamic_shared = value as u32);
        Ok(())
    }

    #[expect(
        clippy::too_many_arguments,
        reason = "these are the arguments of `cuLaunchKernel`"
    )]
    pub fn launch(
        &mut self,
        function: Handle,
        grid_x: u32,
        grid_y: u32,
        grid_z: u32,
        block_x: u32,
        block_y: u32,
        block_z: u32,
        shared_bytes: u32,
        stream: Handle,
        params: Array<Host>,
        extra: Array<Host>,
    ) -> Result {
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let (
            &Function {
                max_dynamic_shared, ..
            },
            _,
            entry,
        ) = self.resolve(function)?;
        ensure(extra.is_null(), NOT_SUPPORTED)?;
        ensure(
            shared_bytes <= max_dynamic_shared
                && entry.check_launch(grid, block, shared_bytes).is_ok(),
            INVALID_VALUE,
        )?;
        ensure(
            entry.registers().unwrap_or(0) * block_x * block_y * block_z <= 65_536,
            LAUNCH_OUT_OF_RESOURCES,
        )?;
        let sizes = entry.param_sizes();
        let args = params
            .get(sizes.len())?
            .iter()
            .zip(sizes)
            .map(|(param, size)| param.read(size).map(<[u8]>::to_vec));
        let args = args.collect::<Result<_>>()?;
        self.submit(
            stream,
            Work::Launch(Launch {
                function,
                grid,
                block,
                shared_bytes,
                args,
            }),
        )
    }

    /// As on a GPU, a fault shows in the calls that follow, not in this one.
    pub fn run(&mut self, launch: &Launch) -> Result {
        self.kernels += 1;
        let (_, module, entry) = self.resolve(launch.function)?;
        if self.settings.execute == 0 {
            return Ok(());
        }
        let options = Options {
            seed: self.settings.seed,
            perturb: self.settings.perturb != 0,
            ..Options::default()
        };
        let args: Vec<_> = launch.args.iter().map(Vec::as_slice).collect();
        let result = self.context.device.launch(
            module,
            entry.name(),
            launch.grid,
            launch.block,
            launch.shared_bytes,
            &args,
            &options,
        );
        if let Err(error) = result {
            eprintln!("the stand-in driver stopped `{}`: {error}", entry.name());
            self.context.fault = Some(match error.kind() {
                ErrorKind::StrayAccess => ILLEGAL_ADDRESS,
                ErrorKind::Misaligned => MISALIGNED_ADDRESS,
                _ => LAUNCH_FAILED,
            });
        }
        Ok(())
    }
}
