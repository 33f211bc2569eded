//! A user's score and mask functions, with what they capture.

use std::cell::RefCell;

use rustc_hash::FxHashMap;
use undivided_expr::captures::{Captures, Element, Number, Tensor};
use undivided_expr::function::Graph;
use undivided_expr::intern::{Interned, Interner};

use crate::{DType, Error, ErrorKind, Result, View, ensure};

pub const MAX_NUMBERS: usize = 32;
pub const MAX_TENSORS: usize = 12;

static GRAPHS: Interner<Graph> = Interner::new();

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
        Self::of(GRAPHS.intern(graph), numbers, tensors)
    }

    /// From a graph's text. Python sends that with every call, so each text is parsed and interned only once.
    pub fn from_text(text: &str, numbers: &[Number], tensors: &[View]) -> Result<Self> {
        thread_local!(static KNOWN: RefCell<FxHashMap<String, Interned<Graph>>> = RefCell::default());
        if let Some(graph) = KNOWN.with_borrow(|known| known.get(text).copied()) {
            return Self::of(graph, numbers, tensors);
        }
        let graph = GRAPHS.intern(text.parse().map_err(|message: String| Error::new(ErrorKind::Value, message))?);
        KNOWN.with_borrow_mut(|known| known.insert(text.into(), graph));
        Self::of(graph, numbers, tensors)
    }

    fn of(graph: Interned<Graph>, numbers: &[Number], tensors: &[View]) -> Result<Self> {
        for (what, count, most) in [("numbers", numbers.len(), MAX_NUMBERS), ("tensors", tensors.len(), MAX_TENSORS)] {
            ensure!(count <= most, Unsupported, "expected functions that capture at most {most} {what}, got {count}");
        }
        for (shape, dtype) in tensors.iter().map(|view| (view.shape(), view.dtype)) {
            ensure!(dtype != DType::F8E4M3, Unsupported, "expected a captured tensor of 16 or 32 bits, got {dtype}");
            ensure!(!shape.contains(&0), Value, "expected a captured tensor with elements, got shape {shape:?}");
        }
        Ok(Self {
            graph,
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
            DType::F8E4M3 => unreachable!("refused when it was captured"),
        };
        Some(Tensor { address: view.address, element, shape: view.shape(), strides: view.strides() })
    }
}
