//! Quantizing to FP8, and back. `_native.pyi` gives their arguments' types.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use undivided::DType;
use undivided::raw::{self, Block, Quantized, Quantizing};

use crate::error::Outcome;
use crate::framework::Framework;
use crate::operands::{Operands, Tensor};

pub fn float_named(name: &str) -> PyResult<DType> {
    let known = [DType::F16, DType::Bf16, DType::F32].into_iter().find(|known| known.name() == name);
    known.ok_or_else(|| PyValueError::new_err(format!("expected float16, bfloat16 or float32, got {name}")))
}

/// 0 stands for a whole axis.
fn block(side: usize) -> PyResult<Block> {
    match side {
        0 => Ok(Block::Whole),
        1 => Ok(Block::One),
        128 => Ok(Block::Of128),
        _ => Err(PyValueError::new_err(format!("expected a block's side to be 1, 128 or None, got {side}"))),
    }
}

/// The data and the scale of a result by rows and of one by columns, each if it is given a block.
#[pyfunction]
pub fn quantize<'py>(
    framework: &Bound<Framework>,
    x: &Tensor<'py>,
    by_rows: Option<[usize; 2]>,
    by_columns: Option<[usize; 2]>,
) -> Outcome<[Option<[Tensor<'py>; 2]>; 2]> {
    let (mut operands, x) = Operands::new(framework, "x", x)?;
    let wanted = |sides: Option<[usize; 2]>, is_column_major| {
        let of = |[rows, columns]: [usize; 2]| -> PyResult<_> {
            Ok(Quantizing { blocks: [block(rows)?, block(columns)?], is_column_major, places: [None, None] })
        };
        sides.map(of).transpose()
    };
    // SAFETY: the view is of `operands`.
    unsafe { raw::quantize(&mut operands, &x, [wanted(by_rows, false)?, wanted(by_columns, true)?]) }
}

#[pyfunction]
pub fn dequantize<'py>(
    framework: &Bound<Framework>,
    data: &Tensor<'py>,
    scale: &Tensor<'py>,
    dtype: &str,
) -> Outcome<Tensor<'py>> {
    let (mut operands, data) = Operands::new(framework, "data", data)?;
    let from = Quantized::new("a Quantized", &data, &operands.input("scale", scale)?)?;
    // SAFETY: the views are of `operands`.
    unsafe { raw::dequantize(&mut operands, from, float_named(dtype)?, None) }
}
