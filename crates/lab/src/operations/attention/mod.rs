//! Attention, forward and backward, as one of the lab's operations.

mod functions;
mod passes;
mod problem;
mod read;
mod suites;

use std::rc::Rc;

use rayon::prelude::*;
use serde_json::{Value, json};
use undivided::{DType, Layout, Result};
use undivided_core::View;
use undivided_reference::{Coverage, Expectation, Upstream};

use self::functions::Places;
use self::problem::Operands;
pub use self::problem::{Attention, Mode};
use crate::device::BenchDevice;
use crate::inputs::{Input, Inputs};
use crate::operation::{Call, Check, Kind, Operation, Override, Rate, Work};

pub const KIND: Kind = Kind { name: "attention", suites: &suites::SUITES, read: read::read };

const OFFSETS: [&str; 2] = ["cu_seqlens_q", "cu_seqlens_k"];

impl Attention {
    fn placed(&self, inputs: &Inputs, set: usize) -> Result<Operands> {
        let (layouts, find) = (self.operands()?, |name| inputs.find(name, set));
        Ok(Operands {
            q: inputs.view("q", set)?,
            k: inputs.view("k", set)?,
            v: inputs.view("v", set)?,
            grad: find("grad").unwrap_or(layouts.grad),
            offsets: find(OFFSETS[0]).zip(find(OFFSETS[1])).map(Into::into),
            mask: find("mask"),
            bias: find("bias"),
            of_function: Places::new(|name| inputs.find(name, set)),
        })
    }

    fn mask_bytes(&self) -> Vec<u8> {
        let row = |query| (0..self.keys).map(move |key| u8::from(self.sees(query, key)));
        (0..self.queries).into_par_iter().flat_map_iter(row).collect()
    }
}

impl Operation for Attention {
    fn kind(&self) -> &'static str {
        KIND.name
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn multiplied_bytes(&self) -> usize {
        if self.fp8 { 1 } else { self.dtype.bytes() }
    }

    fn pass(&self) -> &'static str {
        if self.backward { "backward" } else { "forward" }
    }

    fn describe(&self) -> String {
        let pair = |first: usize, second| if first == second { first.to_string() } else { format!("{first}/{second}") };
        let (heads, dims) = (pair(self.heads, self.kv_heads), pair(self.dim, self.value_dim));
        let sizes = format!("({}, {}, {heads}, {dims})", self.batch, pair(self.queries, self.keys));
        let flags = [
            ("packed", self.ragged.is_some()),
            ("bhsd", self.layout == Layout::Bhsd),
            ("causal", self.causal),
            ("bias", self.bias),
            ("fp8", self.fp8),
        ];
        let mut words = vec![self.pass().into(), self.dtype.to_string(), sizes];
        words.extend(flags.iter().filter(|(_, on)| *on).map(|(word, _)| word.to_string()));
        words.extend(self.window.map(|keys| format!("window {keys}")));
        words.extend(self.document.map(|tokens| format!("documents of {tokens}")));
        words.extend(self.function.map(|function| format!("function {}", function.name())));
        words.join(" ")
    }

    fn fields(&self) -> Value {
        let layout = match self.layout {
            _ if self.ragged.is_some() => "thd",
            Layout::Bshd => "bshd",
            Layout::Bhsd => "bhsd",
        };
        let mut fields = json!({
            "layout": layout,
            "batch": self.batch,
            "seq_len": self.queries,
            "kv_len": self.keys,
            "heads": self.heads,
            "kv_heads": self.kv_heads,
            "head_dim": self.dim,
            "value_dim": self.value_dim,
            "causal": self.causal,
            "window": self.window,
            "document": self.document,
            "lengths": self.ragged.as_ref().map(|lengths| [&lengths.queries, &lengths.keys]),
            "bias": self.bias,
            "inputs": self.distribution.name(),
        });
        if let Some(function) = self.function {
            fields["function"] = function.name().into();
        }
        if self.fp8 {
            fields["precision"] = "fp8".into();
        }
        fields
    }

    fn work(&self) -> Result<Work> {
        // The backward pass reads the output and its gradient, and writes a gradient for each input.
        let Operands { q, k, v, grad, .. } = self.operands()?;
        let tokens: u64 = [q, k, v, grad].iter().map(|view| view.dense_bytes() as u64).sum();
        Ok(Work { flops: self.flops()?, bytes: tokens << u32::from(self.backward), rate: Rate::Flops })
    }

    fn sequences(&self) -> usize {
        self.batch * self.document.map_or(1, |document| self.queries.div_ceil(document))
    }

    fn inputs(&self) -> Result<Vec<Input>> {
        let layouts = self.operands()?;
        // The forward pass has already run on q, k and v, so only the gradient can be refreshed.
        let token = |(name, layout)| Input {
            refreshed: !self.backward || name == "grad",
            ..Input::random(name, layout, self.distribution)
        };
        let mut inputs = Vec::from([("q", layouts.q), ("k", layouts.k), ("v", layouts.v)].map(token));
        inputs.extend(self.backward.then_some(("grad", layouts.grad)).map(token));
        let bias =
            |layout| Input { rotated: false, refreshed: false, ..Input::random("bias", layout, self.distribution) };
        inputs.extend(layouts.bias.map(bias));
        if let Some(([layout, _], lists)) = layouts.offsets.zip(self.offsets()) {
            inputs.extend(OFFSETS.into_iter().zip(lists).map(|(name, list)| Input::integers(name, layout, list)));
        }
        inputs.extend(self.function.map(|function| function.inputs(self)).transpose()?.into_iter().flatten());
        let own = self.clone();
        inputs.extend(layouts.mask.map(|layout| Input::given("mask", layout, move || own.mask_bytes())));
        Ok(inputs)
    }

    fn results(&self) -> Result<Vec<View>> {
        let Operands { q, k, v, grad, .. } = self.operands()?;
        Ok(if self.backward { vec![q, k, v] } else { vec![grad] })
    }

    fn result_names(&self) -> &'static [&'static str] {
        if self.backward { &["dq", "dk", "dv"] } else { &["out"] }
    }

    fn modes(&self) -> Vec<&'static str> {
        self.modes.iter().map(|mode| mode.name()).collect()
    }

    fn prepare<'a>(&'a self, mode: &str, device: &'a BenchDevice, inputs: &Inputs) -> Result<Call<'a>> {
        let mode = self.modes.iter().copied().find(|known| known.name() == mode).unwrap_or(Mode::Native);
        let sets = inputs.each_set(|set| self.placed(inputs, set))?;
        passes::prepare(self, mode, device, sets)
    }

    fn check(&self, inputs: &Inputs) -> Result<Check> {
        let (memory, operands) = (inputs.memory(), self.placed(inputs, 0)?);
        let upstream = Upstream { grad: operands.grad, grad_lse: None, dbias: false, dsinks: false };
        // dk and dv need every query of a head, which takes seconds. The fresh check compares dq alone.
        let coverage = if inputs.fresh { Coverage::Sampled { seed: 1, budget: 0 } } else { inputs.coverage() };
        let expectation = match self.backward {
            true => Expectation::backward(&self.problem(&operands)?, &upstream, &memory, coverage)?,
            false => Expectation::forward(&self.problem(&operands)?, &memory, inputs.coverage())?,
        };
        Ok(Box::new(move |results, memory| {
            let pairs = expectation.tensors.iter().zip(results);
            pairs.map(|(expected, result)| expected.judge(result, memory)).collect()
        }))
    }

    fn changed(&self, change: Override) -> Result<Option<Rc<dyn Operation>>> {
        Ok(match change {
            Override::Backward if !self.backward => Some(Rc::new(Self { backward: true, ..self.clone() })),
            Override::Type(dtype) if dtype != self.dtype => Some(Rc::new(Self { dtype, ..self.clone() })),
            _ => None,
        })
    }

    fn halved(&self) -> Option<Rc<dyn Operation>> {
        Some(Rc::new(self.clone().smaller()?))
    }
}
