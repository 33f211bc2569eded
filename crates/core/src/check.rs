//! The checks on one argument that every operation shares. `name` is what the caller calls it.

use crate::{DType, Result, View, ensure};

pub fn ensure_float(name: &str, view: &View) -> Result<()> {
    ensure!(view.dtype.is_float(), Type, "expected {name} to be float16, bfloat16 or float32, got {}", view.dtype);
    Ok(())
}

pub fn ensure_dtype(name: &str, view: &View, dtype: DType) -> Result<()> {
    ensure!(view.dtype == dtype, Type, "expected {name} to be {dtype}, got {}", view.dtype);
    Ok(())
}

/// `view` must have the type of the argument `model`, which is `dtype`.
pub fn ensure_same_dtype(name: &str, view: &View, model: &str, dtype: DType) -> Result<()> {
    ensure!(view.dtype == dtype, Type, "expected {name} to be {dtype} like {model}, got {}", view.dtype);
    Ok(())
}

pub fn ensure_shape(name: &str, view: &View, shape: &[usize]) -> Result<()> {
    ensure!(view.shape() == shape, Value, "expected {name} of shape {shape:?}, got {:?}", view.shape());
    Ok(())
}

/// `view` must have the type and the shape of `layout`.
pub fn ensure_like(name: &str, view: &View, layout: &View) -> Result<()> {
    ensure_dtype(name, view, layout.dtype)?;
    ensure_shape(name, view, layout.shape())
}
