//! A crate that uses attnc as an inference engine would: `build.rs` compiles the kernels, and the
//! library needs only the runtime.
//!
//! Rust checks the arguments. This compiles:
//!
//! ```
//! use attnc_consumer::attention::Attend;
//!
//! fn rebuild(Attend { q, k, v, used, scale, o }: Attend) -> Attend {
//!     Attend { q, k, v, used, scale, o }
//! }
//! fn change<'a>(args: &mut Attend<'a>, used: &'a [i32], o: &'a mut [attnc_runtime::f16]) {
//!     args.used = attnc_runtime::Tensor::new(used, [1]);
//!     args.scale = 1f32.into();
//!     args.o = attnc_runtime::TensorMut::new(o, [1, 4, 1, 64]);
//! }
//! fn run(plan: &mut attnc_runtime::cpu::Plan, mut args: Attend) {
//!     plan.run(&mut args).unwrap();
//! }
//! ```
//!
//! A missing argument does not:
//!
//! ```compile_fail,E0063
//! use attnc_consumer::attention::Attend;
//! fn rebuild(Attend { q, k, v, used, scale, o }: Attend) -> Attend {
//!     Attend { q, k, v, scale, o }
//! }
//! ```
//!
//! Nor does the wrong element type, rank, scalar or direction:
//!
//! ```compile_fail,E0308
//! fn change<'a>(args: &mut attnc_consumer::attention::Attend<'a>, used: &'a [i64]) {
//!     args.used = attnc_runtime::Tensor::new(used, [1]);
//! }
//! ```
//!
//! ```compile_fail,E0308
//! fn change<'a>(args: &mut attnc_consumer::attention::Attend<'a>, used: &'a [i32]) {
//!     args.used = attnc_runtime::Tensor::new(used, [1, 1]);
//! }
//! ```
//!
//! ```compile_fail,E0277
//! fn change(args: &mut attnc_consumer::attention::Attend) {
//!     args.scale = 1i32.into();
//! }
//! ```
//!
//! ```compile_fail,E0308
//! fn change<'a>(args: &mut attnc_consumer::attention::Attend<'a>, o: &'a [attnc_runtime::f16]) {
//!     args.o = attnc_runtime::Tensor::new(o, [1, 4, 1, 64]);
//! }
//! ```
//!
//! Nor does host memory on a GPU:
//!
//! ```compile_fail,E0271
//! fn run(plan: &mut attnc_runtime::cuda::Plan, mut args: attnc_consumer::attention::Attend) {
//!     plan.run(&mut args).unwrap();
//! }
//! ```

/// The bindings of `kernels/attention.attn`.
pub mod attention {
    include!(concat!(env!("OUT_DIR"), "/attention.rs"));
}

/// The bindings of `kernels/names.attn`, in two variants.
pub mod names {
    include!(concat!(env!("OUT_DIR"), "/names.rs"));
}
