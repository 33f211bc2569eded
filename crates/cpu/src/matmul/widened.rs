//! A GEMM with FP8 operands, which runs in f32 on dequantized copies.

use undivided_core::matmul::Gemm;
use undivided_core::quantized::{Block, Dequantize, Pass, Quantized, Scale};
use undivided_core::{DType, Result, View};

use super::grouped;
use crate::memory::{Memory, Scratch};
use crate::quantized;
use crate::simd::Simd;
use crate::threads::Team;

/// Room for an operand in f32.
struct Widened {
    scratch: Scratch,
    /// The scratch in the operand's shape, with its broadcast axes.
    view: View,
}

/// Without the leading axes along which neither the data nor the scale varies.
fn collapsed(data: View, scale: Option<Scale>) -> Result<View> {
    (0..2).try_fold(data, |data, axis| {
        let varies = data.strides()[axis] != 0 || scale.is_some_and(|scale| scale.view.strides()[axis] != 0);
        if varies { Ok(data) } else { data.slice(axis, 0..1) }
    })
}

impl Widened {
    /// For the elements of `part`, which broadcasts to `shape`.
    fn new(part: &View, shape: &[usize]) -> Result<Self> {
        let layout = part.dense_like(part.shape()[3]);
        let scratch = Scratch::new(View::new("an operand", 0, DType::F32, layout.shape(), layout.strides())?)?;
        let spread = scratch.view.broadcastable::<4>();
        Ok(Self { view: View::new("an operand", spread.address, DType::F32, shape, spread.strides())?, scratch })
    }

    fn fill<S: Simd>(&self, simd: S, memory: Memory, team: &Team, data: View, scale: Option<Scale>) -> Result<()> {
        static ONE: f32 = 1.0;
        let one = View::new("one", std::ptr::from_ref(&ONE).expose_provenance() as u64, DType::F32, &[1; 4], &[0; 4])?;
        let from = Quantized { data, scale: scale.unwrap_or(Scale { view: one, blocks: [Block::Whole; 2] }) };
        quantized::run(simd, memory, team, &Pass::Dequantize(Dequantize { from, out: self.scratch.view }))
    }
}

pub fn run<S: Simd>(simd: S, memory: Memory, team: &Team, gemm: &Gemm) -> Result<()> {
    let widen = |operand: usize| -> Result<Widened> {
        let (stored, scale) = (gemm.stored(operand), gemm.scales[operand]);
        let part = collapsed(stored, scale)?;
        let copy = Widened::new(&part, stored.shape())?;
        copy.fill(simd, memory, team, part, scale).map(|()| copy)
    };
    let a = widen(0)?;
    let mut plain = Gemm { dtype: DType::F32, a: a.view, scales: [None; 2], ..*gemm };
    let Some(mut groups) = gemm.groups else {
        let b = widen(1)?;
        return super::run(simd, memory, team, &Gemm { b: b.view, ..plain });
    };
    if let Some(gather) = &mut groups.gather {
        (gather.source, plain.a) = (a.view, View::new("a", 0, DType::F32, gemm.a.shape(), &[0; 4])?);
    }
    // Groups take turns in one copy, and those without rows are not read.
    let b = Widened::new(&gemm.b.slice(1, 0..1)?, gemm.b.shape())?;
    let prepare = |group: usize| {
        let scale = gemm.scales[1].map(|scale| scale.slice(1, group..group + 1)).transpose()?;
        b.fill(simd, memory, team, gemm.b.slice(1, group..group + 1)?, scale)
    };
    grouped::run(simd, memory, team, &Gemm { b: b.view, ..plain }, &groups, Some(&prepare))
}
