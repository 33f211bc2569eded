//! A user's score and mask functions, with what they capture.

use undivided_expr::captures::{Captures, Element, Number, Tensor};
use undivided_expr::function::Graph;
use undivided_expr::intern::{Interned, Interner};

use crate::{DType, Result, View, ensure};

pub const MAX_NUMBERS: usize = 32;
pub const MAX_TENSORS: usize = 12;

#[derive(Clone, Copy, Debug)]
pub struct Functions {
    pub(super) graph: Interned<Graph>,
    numbers: [Option<Number>; MAX_NUMBERS],
    tensors: [Option<View>; MAX_TENSORS],
    /// A bit for each tensor whose gradient the backward pass gives.
    pub learned: u32,
}

impl Functions {
    /// The graph itself is checked with the problem.
    pub fn new(graph: Graph, numbers: &[Number], tensors: &[View]) -> Result<Self> {
        static GRAPHS: Interner<Graph> = Interner::new();
        for (what, count, most) in [("numbers", numbers.len(), MAX_NUMBERS), ("tensors", tensors.len(), MAX_TENSORS)] {
            ensure!(count <= most, Unsupported, "expected functions that capture at most {most} {what}, got {count}");
        }
        for shape in tensors.iter().map(View::shape) {
            ensure!(!shape.contains(&0), Value, "expected a captured tensor with elements, got shape {shape:?}");
        }
        Ok(Self {
            graph: GRAPHS.intern(graph),
            numbers: std::array::from_fn(|index| numbers.get(index).copied()),
            tensors: std::array::from_fn(|index| tensors.get(index).copied()),
            learned: 0,
        })
    }

    pub(super) fn numbers(&self) -> impl Iterator<Item = Number> {
        self.numbers.iter().flatten().copied()
    }

    pub fn tensors(&self) -> impl Iterator<Item = &View> {
        self.tensors.iter().flatten()
    }

    /// The indices of the tensors that get gradients.
    pub fn learned(&self) -> impl Iterator<Item = usize> + use<> {
        let learned = self.learned;
        (0..MAX_TENSORS).filter(move |index| learned >> index & 1 == 1)
    }
}

impl Captures for Functions {
    fn number(&self, index: usize) -> Option<Number> {
        *self.numbers.get(index)?
    }

    fn tensor(&self, index: usize) -> Option<Tensor<'_>> {
        let view = self.tensors.get(index)?.as_ref()?;
        let element = match view.dtype {
            DType::F16 => Element::F16,
            DType::Bf16 => Element::Bf16,
            DType::F32 => Element::F32,
            DType::Bool => Element::Bool,
            DType::U8 => Element::U8,
            DType::I32 => Element::I32,
            DType::I64 => Element::I64,
        };
        Some(Tensor { address: view.address, element, shape: view.shape(), strides: view.strides() })
    }
}
