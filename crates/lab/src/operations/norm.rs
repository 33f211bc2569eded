//! The norms and RoPE as the lab's operations. `x` is (tokens, heads, dim), and a row is one head.

use std::rc::Rc;

use serde_json::{Value, json};
use undivided::raw::{self, NormGradients};
use undivided::{DType, Device, Layout, Result};
use undivided_core::norm::{self, Backward, Pass, Rotation};
use undivided_core::{View, ensure};
use undivided_reference::judge_norm;

use crate::device::BenchDevice;
use crate::fields::Fields;
use crate::inputs::{Distribution, Input, Inputs};
use crate::operation::{Call, Check, Kind, Operation, Override, Rate, Suite, Work, Workload};

pub const NORM: Kind = Kind {
    name: "norm",
    suites: &[Suite { name: "norms", about: "RMSNorm and LayerNorm, with a residual and both passes", make: norms }],
    read: read_norm,
};
pub const ROTARY: Kind = Kind {
    name: "rotary",
    suites: &[Suite { name: "rope", about: "RoPE of queries and keys, in halves and interleaved", make: rope }],
    read: read_rotary,
};

/// The peers use it too.
const EPS: f64 = 1e-5;

#[derive(Clone, Copy, Debug)]
struct Norm {
    /// `None` is RoPE.
    kind: Option<norm::Kind>,
    dtype: DType,
    tokens: usize,
    heads: usize,
    dim: usize,
    residual: bool,
    interleaved: bool,
    backward: bool,
}

impl Norm {
    fn new(kind: Option<norm::Kind>, [tokens, heads, dim]: [usize; 3]) -> Self {
        Self { kind, dtype: DType::Bf16, tokens, heads, dim, residual: false, interleaved: false, backward: false }
    }

    fn layout(&self, name: &str) -> Result<View> {
        match name {
            "weight" | "bias" | "dweight" | "dbias" => View::contiguous(name, 0, self.dtype, &[self.dim]),
            "cos" | "sin" => View::contiguous(name, 0, DType::F32, &[self.tokens, self.dim / 2]),
            _ => View::contiguous(name, 0, self.dtype, &[self.tokens, self.heads, self.dim]),
        }
    }

    fn names(&self) -> impl Iterator<Item = &'static str> + use<> {
        let parameters: &[&str] = match self.kind {
            None => &["cos", "sin"],
            Some(norm::Kind::Rms) => &["weight"],
            Some(norm::Kind::Layer) => &["weight", "bias"],
        };
        let others = [self.residual.then_some("residual"), self.backward.then_some("grad")];
        ["x"].into_iter().chain(parameters.iter().copied()).chain(others.into_iter().flatten())
    }

    /// The call, and the gradient if it is the backward pass of a norm.
    fn call(&self, inputs: &Inputs, set: usize) -> Result<(norm::Call, Option<View>)> {
        let (x, find) = (inputs.view("x", set)?, |name| inputs.find(name, set));
        if let Some((cos, sin)) = find("cos").zip(find("sin")) {
            let rotation = Rotation::of_tokens(&x, Layout::Bshd, [cos, sin], self.interleaved, None)?;
            let (x, rotation) = find("grad").map_or((x, rotation), |grad| (grad, rotation.transposed()));
            return Ok((norm::Call::rotating(x, rotation), None));
        }
        let (residual, weight, bias) = (find("residual"), find("weight"), find("bias"));
        Ok((norm::Call { residual, weight, bias, ..norm::Call::new(x, self.kind, EPS) }, find("grad")))
    }
}

impl Operation for Norm {
    fn kind(&self) -> &'static str {
        if self.kind.is_some() { NORM.name } else { ROTARY.name }
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn pass(&self) -> &'static str {
        if self.backward { "backward" } else { "forward" }
    }

    fn describe(&self) -> String {
        let Self { dtype, tokens, heads, dim, .. } = self;
        let options = [(self.residual, " residual"), (self.interleaved, " interleaved"), (self.backward, " backward")];
        let options: String = options.into_iter().filter_map(|(is_on, name)| is_on.then_some(name)).collect();
        match self.kind {
            Some(kind) => format!("{} {dtype} ({tokens}, {dim}){options}", kind.name()),
            None => format!("rotary {dtype} ({tokens}, {heads}, {dim}){options}"),
        }
    }

    fn fields(&self) -> Value {
        match self.kind {
            Some(kind) => {
                json!({"kind": kind.name(), "rows": self.tokens, "columns": self.dim, "residual": self.residual})
            }
            None => {
                json!({"tokens": self.tokens, "heads": self.heads, "dim": self.dim, "interleaved": self.interleaved})
            }
        }
    }

    fn work(&self) -> Result<Work> {
        // RoPE's backward pass does not read x.
        let read = self.names().skip(usize::from(self.backward && self.kind.is_none()));
        let bytes =
            read.chain(self.result_names().iter().copied()).map(|name| Ok(self.layout(name)?.dense_bytes() as u64));
        Ok(Work { flops: 0, bytes: bytes.sum::<Result<u64>>()?, rate: Rate::Bytes })
    }

    fn inputs(&self) -> Result<Vec<Input>> {
        // A peer's forward pass has already run, so only the gradient can be refreshed.
        let input = |name, layout| Input {
            refreshed: !self.backward || name == "grad",
            ..Input::random(name, layout, Distribution::Normal)
        };
        self.names().map(|name| Ok(input(name, self.layout(name)?))).collect()
    }

    fn results(&self) -> Result<Vec<View>> {
        self.result_names().iter().map(|name| self.layout(name)).collect()
    }

    fn result_names(&self) -> &'static [&'static str] {
        match self.kind {
            _ if !self.backward => &["out", "sum"][..1 + usize::from(self.residual)],
            None => &["dx"],
            Some(norm::Kind::Rms) => &["dx", "dweight"],
            Some(norm::Kind::Layer) => &["dx", "dweight", "dbias"],
        }
    }

    fn prepare<'a>(&'a self, _mode: &str, _: &'a BenchDevice, inputs: &Inputs) -> Result<Call<'a>> {
        let sets = inputs.each_set(|set| self.call(inputs, set))?;
        Ok(Box::new(move |caller, set, results| {
            let ((call, grad), [second, third]) = (&sets[set], [1, 2].map(|at| results.get(at).copied()));
            let places = NormGradients { x: results[0], weight: second, bias: third };
            // SAFETY: the contract of `Call`.
            unsafe {
                match grad {
                    Some(grad) => raw::norm_backward(caller, call, grad, None, places).map(drop),
                    None => raw::norm(caller, call, results[0], second).map(drop),
                }
            }
        }))
    }

    fn check(&self, inputs: &Inputs) -> Result<Check> {
        let ((call, grad), coverage) = (self.call(inputs, 0)?, inputs.coverage());
        Ok(Box::new(move |results, memory| {
            let [dweight, dbias] = [1, 2].map(|at| results.get(at).copied());
            let pass = match grad {
                Some(grad) => Pass::backward(&call, &Backward { grad, grad_sum: None, dweight, dbias }, &results[0])?,
                None => Pass::forward(&call, &results[0], results.get(1))?,
            };
            judge_norm(&pass, memory, coverage)
        }))
    }

    fn changed(&self, change: Override) -> Result<Option<Rc<dyn Operation>>> {
        if self.residual {
            change.only_type("a norm with a residual")?;
        }
        Ok(match change {
            Override::Type(dtype) if dtype != self.dtype => Some(Rc::new(Self { dtype, ..*self })),
            Override::Backward if !self.backward => Some(Rc::new(Self { backward: true, ..*self })),
            _ => None,
        })
    }

    fn halved(&self) -> Option<Rc<dyn Operation>> {
        (self.tokens > 1).then(|| Rc::new(Self { tokens: self.tokens / 2, ..*self }) as _)
    }
}

fn read_norm(fields: &mut Fields) -> Result<Rc<dyn Operation>> {
    let kind = fields.choice("kind", &norm::Kind::ALL.map(|kind| (kind.name(), kind)))?.unwrap_or(norm::Kind::Rms);
    let sizes = [fields.required_size("rows")?, 1, fields.required_size("columns")?];
    let (dtype, residual, backward) =
        (fields.dtype()?.unwrap_or(DType::Bf16), fields.flag("residual")?, fields.backward()?);
    ensure!(!(residual && backward), Unsupported, "expected a residual only in a forward pass, got a backward one");
    Ok(Rc::new(Norm { dtype, residual, backward, ..Norm::new(Some(kind), sizes) }))
}

fn read_rotary(fields: &mut Fields) -> Result<Rc<dyn Operation>> {
    let sizes = [fields.required_size("tokens")?, fields.required_size("heads")?, fields.required_size("dim")?];
    let (dtype, interleaved) = (fields.dtype()?.unwrap_or(DType::Bf16), fields.flag("interleaved")?);
    Ok(Rc::new(Norm { dtype, interleaved, backward: fields.backward()?, ..Norm::new(None, sizes) }))
}

/// How many times fewer tokens a suite has.
fn fewer(device: Device) -> usize {
    if device == Device::Cpu { 16 } else { 1 }
}

fn norms(device: Device) -> Vec<Workload> {
    use norm::Kind::{Layer, Rms};
    let mut workloads = Vec::new();
    for (kind, rows, columns) in
        [(Rms, 8192, 4096), (Rms, 8192, 2048), (Rms, 131_072, 128), (Layer, 8192, 4096), (Layer, 32_768, 1536)]
    {
        let plain = Norm::new(Some(kind), [rows / fewer(device), 1, columns]);
        let forms =
            [("fwd", plain), ("add", Norm { residual: true, ..plain }), ("bwd", Norm { backward: true, ..plain })];
        let name = |form| format!("{}_{form}_{}x{columns}", kind.name(), plain.tokens);
        workloads.extend(forms.map(|(form, norm)| Workload::new(name(form), norm)));
    }
    workloads
}

fn rope(device: Device) -> Vec<Workload> {
    let workload = |(tokens, heads, dim, interleaved): (usize, usize, usize, bool)| {
        let (tokens, form) = (tokens / fewer(device), if interleaved { "interleaved" } else { "halves" });
        let rotary = Norm { interleaved, ..Norm::new(None, [tokens, heads, dim]) };
        Workload::new(format!("rope_{form}_{tokens}x{heads}x{dim}"), rotary)
    };
    [(8192, 32, 64, false), (8192, 32, 128, false), (4608, 24, 128, true), (32_768, 12, 128, true)].map(workload).into()
}
