//! FP8 tensors with scales.

use crate::raw::{self, Allocating, Quantizing};
use crate::{Block, DType, Result, Stream, Tensor, TensorView};

/// FP8 values, and an f32 scale for each block of their last two axes. An element stands for its value times its scale.
#[derive(Debug)]
pub struct Quantized {
    /// Of [`DType::F8E4M3`].
    pub data: Tensor,
    /// Along each of the last two axes it has one value, one for each index, or one for each 128.
    pub scale: Tensor,
}

/// `x` in FP8, with these `blocks` of its rows and of its columns. An element that is not finite becomes NaN.
///
/// ```
/// # use undivided::{Block, Linear, TensorView, bf16, quantize};
/// let x = quantize(TensorView::from_slice(&[448f32, 2.0], &[1, 2])?, [Block::One, Block::Whole])?;
/// let weight = quantize(TensorView::from_slice(&[0f32, 7.0], &[1, 2])?, [Block::Of128; 2])?;
/// assert_eq!(Linear::new().forward(&x, &weight)?.to_vec::<bf16>()?, [bf16::from_f32(14.0)]);
/// assert_eq!(x.dequantize(undivided::DType::F32)?.to_vec::<f32>()?, [448.0, 2.0]);
/// # Ok::<(), undivided::Error>(())
/// ```
pub fn quantize<'t>(x: impl Into<TensorView<'t>>, blocks: [Block; 2]) -> Result<Quantized> {
    // A GEMM sums along a block, and reads that axis fastest if it is contiguous.
    let (x, wanted) = (x.into(), Quantizing { blocks, is_column_major: blocks[1] == Block::One, places: [(); 2] });
    // SAFETY: the input is borrowed and on the stream.
    let [result, _] = unsafe { raw::quantize(&mut Allocating(x.stream), &x.view, [Some(wanted), None]) }?;
    let [data, scale] = result.expect("it was given places");
    Ok(Quantized { data, scale })
}

impl Quantized {
    /// Its values, rounded to `dtype`.
    pub fn dequantize(&self, dtype: DType) -> Result<Tensor> {
        let data = self.data.view();
        let from =
            raw::Quantized::new("the tensor", &data.view, &self.scale.view().beside("scale", "data", data.stream)?)?;
        // SAFETY: the inputs are borrowed and on the stream.
        unsafe { raw::dequantize(&mut Allocating(data.stream), from, dtype, ()) }
    }
}

/// An operand of a GEMM: a tensor of floats, or a [`Quantized`]. With two of those the result is bf16.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    pub(crate) data: TensorView<'a>,
    scale: Option<TensorView<'a>>,
}

impl<'a> Operand<'a> {
    /// A [`Quantized`] in the caller's memory, such as a checkpoint's weight.
    pub fn quantized(data: impl Into<TensorView<'a>>, scale: impl Into<TensorView<'a>>) -> Self {
        Self { data: data.into(), scale: Some(scale.into()) }
    }

    /// As [`TensorView::beside`].
    pub(crate) fn beside(self, name: &str, first: &str, stream: Stream) -> Result<raw::Operand> {
        let scale = self.scale.map(|scale| scale.beside("a scale", first, stream)).transpose()?;
        raw::Operand::new(name, &self.data.beside(name, first, stream)?, scale.as_ref())
    }
}

impl<'a, T: Into<TensorView<'a>>> From<T> for Operand<'a> {
    fn from(data: T) -> Self {
        Self { data: data.into(), scale: None }
    }
}

impl<'a> From<&'a Quantized> for Operand<'a> {
    fn from(Quantized { data, scale }: &'a Quantized) -> Self {
        Self::quantized(data, scale)
    }
}
