//! Finds a call's program, compiles it once, and runs it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{LazyLock, Mutex, PoisonError};

use attnc_compiler::{Compiler, Target};
use attnc_runtime::{Module, Options, Program};
use candle_core::{DType, Device, Error, Result, Tensor, bail};

use super::variant::{Right, Variant};
use crate::arg::to_attnc;
use crate::{Arg, Plan};

/// The arguments of any of the functions.
pub(super) struct Call<'a> {
    pub qkv: [&'a Tensor; 3],
    pub scale: f32,
    pub offsets: Option<[&'a Tensor; 2]>,
    /// The block table, and the slots in a page.
    pub pages: Option<(&'a Tensor, usize)>,
    pub ranges: Option<&'a Tensor>,
    /// The keys that a query sees before and after its own position.
    pub window: [Option<usize>; 2],
    pub slopes: Option<&'a Tensor>,
    /// Off unless it is above zero.
    pub softcap: f32,
}

/// A variant's program, by whether it is for a GPU. The lock makes other threads wait for a
/// compilation instead of repeating it.
static PROGRAMS: LazyLock<Mutex<HashMap<(Variant, bool), Program>>> = LazyLock::new(Mutex::default);

thread_local! {
    /// A plan runs one call at a time, and candle's CUDA stream differs from thread to thread.
    static PLANS: RefCell<Vec<(Variant, Device, Plan)>> = const { RefCell::new(Vec::new()) };
}

impl<'a> Call<'a> {
    pub fn new(qkv: [&'a Tensor; 3], scale: f32, window: [Option<usize>; 2]) -> Self {
        Call {
            qkv,
            scale,
            offsets: None,
            pages: None,
            ranges: None,
            window,
            slopes: None,
            softcap: 0.0,
        }
    }

    pub fn run(self) -> Result<Tensor> {
        let (variant, device) = (self.variant()?, self.qkv[0].device());
        PLANS.with_borrow_mut(|plans| {
            let known = |(kind, on, _): &(Variant, Device, Plan)| {
                *kind == variant && on.same_device(device)
            };
            let index = plans.iter().position(known).unwrap_or(plans.len());
            if index == plans.len() {
                let program = program(variant, device.is_cuda())?;
                let plan = Plan::new(&program, device, &Options::new())?;
                plans.push((variant, device.clone(), plan));
            }
            let [o] = plans[index].2.run(self.args(&variant))?;
            Ok(o)
        })
    }

    fn variant(&self) -> Result<Variant> {
        let [q, k, v] = self.qkv;
        let (query_axes, key_axes): (&[_], &[_]) = match (self.offsets, self.pages) {
            (None, _) => (&["batch", "tokens"], &["batch", "tokens"]),
            (Some(_), None) => (&["tokens"], &["tokens"]),
            (Some(_), Some(_)) => (&["tokens"], &["pages", "slots"]),
        };
        let (heads, dim) = heads_and_dim("q", q, query_axes)?;
        let (kv_heads, _) = heads_and_dim("k", k, key_axes)?;
        let (_, v_dim) = heads_and_dim("v", v, key_axes)?;
        if !matches!(q.dtype(), DType::F16 | DType::BF16 | DType::F32) {
            bail!(
                "`q` is {}, but attention takes f16, bf16 or f32",
                q.dtype().as_str()
            );
        }
        if heads == 0 || !heads.is_multiple_of(kv_heads) {
            bail!(
                "`q` has {heads} heads, which do not make whole groups for the {kv_heads} of `k`"
            );
        }
        let offsets = self.offsets.map(|[q, k]| -> Result<_> {
            Ok([index_type("seqlens_q", q)?, index_type("seqlens_k", k)?])
        });
        let pages = self
            .pages
            .map(|(table, slots)| -> Result<_> { Ok((index_type("block_table", table)?, slots)) });
        // Without a mask, the ranges have nothing to lift.
        let ranges = self.ranges.filter(|_| self.window != [None, None]);
        Ok(Variant {
            dtype: to_attnc("q", q.dtype())?,
            heads,
            kv_heads,
            dim,
            v_dim,
            offsets: offsets.transpose()?,
            pages: pages.transpose()?,
            ranges: (ranges.map(|ranges| index_type("mm_prefix_ranges", ranges))).transpose()?,
            left: self.window[0].is_some(),
            right: match self.window[1] {
                None => Right::All,
                Some(0) => Right::Causal,
                Some(_) => Right::Window,
            },
            alibi: self.slopes.is_some(),
            softcap: self.softcap > 0.0,
        })
    }

    fn args(&self, variant: &Variant) -> impl Iterator<Item = (&'static str, Arg)> {
        let [q, k, v] = self.qkv.map(Arg::from);
        // No sequence is as long as the widest `i32`.
        let width = |keys: usize| Arg::from(i32::try_from(keys).unwrap_or(i32::MAX));
        let [left, right] = self.window;
        let ranges = variant.ranges.and(self.ranges);
        let all = [
            ("q", Some(q)),
            ("k", Some(k)),
            ("v", Some(v)),
            ("softmax_scale", Some(self.scale.into())),
            ("seqlens_q", self.offsets.map(|[q, _]| q.into())),
            ("seqlens_k", self.offsets.map(|[_, k]| k.into())),
            ("block_table", self.pages.map(|(table, _)| table.into())),
            ("window_size_left", left.map(width)),
            (
                "window_size_right",
                right.filter(|&keys| keys > 0).map(width),
            ),
            ("mm_prefix_ranges", ranges.map(Arg::from)),
            ("softcap", variant.softcap.then(|| self.softcap.into())),
            ("alibi_slopes", self.slopes.map(Arg::from)),
        ];
        all.into_iter().filter_map(|(name, arg)| Some((name, arg?)))
    }
}

fn heads_and_dim(name: &str, tensor: &Tensor, outer: &[&str]) -> Result<(usize, usize)> {
    match tensor.dims().get(outer.len()..) {
        Some(&[heads, dim @ 1..=576]) => Ok((heads, dim)),
        Some(&[_, dim]) => bail!("`{name}` has a head size of {dim}, but attnc takes 1 to 576"),
        _ => bail!(
            "`{name}` has shape {:?}, but its axes must be [{}, heads, head size]",
            tensor.dims(),
            outer.join(", ")
        ),
    }
}

fn index_type(name: &str, tensor: &Tensor) -> Result<attnc_runtime::DType> {
    match tensor.dtype() {
        dtype @ (DType::U32 | DType::I32 | DType::I64) => to_attnc(name, dtype),
        other => bail!(
            "`{name}` is {}, but must be u32, i32 or i64",
            other.as_str()
        ),
    }
}

fn program(variant: Variant, for_gpu: bool) -> Result<Program> {
    let mut programs = PROGRAMS.lock().unwrap_or_else(PoisonError::into_inner);
    let vacant = match programs.entry((variant, for_gpu)) {
        Entry::Occupied(known) => return Ok(known.get().clone()),
        Entry::Vacant(vacant) => vacant,
    };
    // The CPU runs a module for any target.
    let targets: &[_] = match for_gpu {
        true => &[Target::Sm80, Target::Sm90a],
        false => &[Target::Sm80],
    };
    let source = variant.source();
    let compile = |&target| {
        let module = Compiler::new()
            .target(target)
            .compile_str("flash_attn.attn", &source);
        Ok(module.map_err(Error::msg)?.ptx().to_owned())
    };
    let texts = targets.iter().map(compile).collect::<Result<Vec<_>>>()?;
    let program = Module::load_targets(texts).and_then(|module| module.program("flash_attn"));
    Ok(vacant.insert(program.map_err(Error::wrap)?).clone())
}
