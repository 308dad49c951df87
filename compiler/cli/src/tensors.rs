//! Tensor files.

use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::failure::{Failure, Result};

/// The bytes of a safetensors file that holds these tensors.
pub fn encode<'a>(
    tensors: impl Iterator<Item = (&'a str, Dtype, Vec<usize>, &'a [u8])>,
) -> Result<Vec<u8>> {
    let view = |(name, dtype, shape, bytes)| Ok((name, TensorView::new(dtype, shape, bytes)?));
    let views: Result<Vec<_>, _> = tensors.map(view).collect();
    (views.and_then(|views| safetensors::serialize(views, None))).map_err(Failure::from_cause)
}
