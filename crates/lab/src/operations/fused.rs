//! `gated_linear` and `linear_cross_entropy` as the lab's operations.

use std::rc::Rc;

use serde_json::{Value, json};
use undivided::raw::{self, Captured, CrossEntropy, Epilogue, Gated, Loss};
use undivided::{Activation, DType, Device, Result};
use undivided_core::View;
use undivided_core::matmul::GatedProblem;
use undivided_reference::{ExpectedCrossEntropy, ExpectedMatmul};

use crate::device::BenchDevice;
use crate::fields::Fields;
use crate::inputs::{Distribution, Input, Inputs};
use crate::operation::{Call, Check, Kind, Operation, Override, Rate, Suite, Work, Workload, halve_largest};

pub const GATED: Kind = Kind {
    name: "gated_linear",
    suites: &[Suite { name: "gated", about: "SwiGLU's two projections, for prefill and for decoding", make: gated }],
    read: |fields| Ok(Rc::new(GatedLinear(Layer::read(fields)?))),
};
pub const LOSS: Kind = Kind {
    name: "linear_cross_entropy",
    suites: &[Suite { name: "loss", about: "a language model's last layer with its mean loss", make: loss }],
    read: |fields| Ok(Rc::new(LinearCrossEntropy { layer: Layer::read(fields)?, backward: fields.backward()? })),
};

/// x of (rows, inner), and weights of (columns, inner).
#[derive(Clone, Copy, Debug)]
struct Layer {
    dtype: DType,
    rows: usize,
    inner: usize,
    columns: usize,
}

impl Layer {
    fn new([rows, inner, columns]: [usize; 3]) -> Self {
        Self { dtype: DType::Bf16, rows, inner, columns }
    }

    fn read(fields: &mut Fields) -> Result<Self> {
        let sizes = [fields.required_size("rows")?, fields.required_size("inner")?, fields.required_size("columns")?];
        Ok(Self { dtype: fields.dtype()?.unwrap_or(DType::Bf16), ..Self::new(sizes) })
    }

    fn label(&self) -> String {
        format!("{}x{}x{}", self.rows, self.inner, self.columns)
    }

    fn fields(&self) -> Value {
        json!({"rows": self.rows, "inner": self.inner, "columns": self.columns})
    }

    /// Of x, a weight and their product.
    fn layouts(&self) -> Result<[View; 3]> {
        let matrix = |name, shape: [usize; 2]| View::contiguous(name, 0, self.dtype, &shape);
        let Self { rows, inner, columns, .. } = *self;
        Ok([matrix("x", [rows, inner])?, matrix("weight", [columns, inner])?, matrix("out", [rows, columns])?])
    }

    /// For so many `gemms`, which move x, a weight and their product so many `times` each.
    fn work(&self, gemms: usize, times: [usize; 3]) -> Result<Work> {
        let flops = [2, gemms, self.rows, self.inner, self.columns].map(|factor| factor as f64).iter().product::<f64>();
        let bytes: usize = self.layouts()?.iter().zip(times).map(|(layout, times)| layout.dense_bytes() * times).sum();
        Ok(Work { flops: flops as u64, bytes: bytes as u64, rate: Rate::Flops })
    }

    fn halved(mut self) -> Option<Self> {
        halve_largest([&mut self.inner, &mut self.rows, &mut self.columns])?;
        Some(self)
    }

    fn changed(self, dtype: DType) -> Option<Self> {
        (dtype != self.dtype).then_some(Self { dtype, ..self })
    }
}

/// The forward pass, with SiLU.
#[derive(Clone, Copy, Debug)]
struct GatedLinear(Layer);

fn gated_inputs(inputs: &Inputs, set: usize) -> Result<[View; 3]> {
    Ok([inputs.view("x", set)?, inputs.view("gate_weight", set)?, inputs.view("up_weight", set)?])
}

impl Operation for GatedLinear {
    fn kind(&self) -> &'static str {
        GATED.name
    }

    fn dtype(&self) -> DType {
        self.0.dtype
    }

    fn describe(&self) -> String {
        format!("SwiGLU {} {}", self.0.dtype, self.0.label())
    }

    fn fields(&self) -> Value {
        self.0.fields()
    }

    fn work(&self) -> Result<Work> {
        self.0.work(2, [1, 2, 1])
    }

    fn inputs(&self) -> Result<Vec<Input>> {
        let [x, weight, _] = self.0.layouts()?;
        let x = Input::random("x", x, Distribution::Normal);
        Ok(vec![x, Input::weight("gate_weight", weight, 0), Input::weight("up_weight", weight, 1)])
    }

    fn results(&self) -> Result<Vec<View>> {
        Ok(vec![self.0.layouts()?[2]])
    }

    fn prepare<'a>(&'a self, _mode: &str, device: &'a BenchDevice, inputs: &Inputs) -> Result<Call<'a>> {
        let sets = inputs.each_set(|set| gated_inputs(inputs, set))?;
        let gate = device.allocate(&self.0.layouts()?[2], 1)?;
        Ok(Box::new(move |caller, set, results| {
            let places = Gated { out: results[0], gate: gate.view(0), up: None };
            // SAFETY: the contract of `Call`, and the gate's buffer is ours.
            unsafe { raw::gated_linear(caller, sets[set].each_ref().map(Into::into), None, Activation::Silu, places) }
                .map(drop)
        }))
    }

    fn check(&self, inputs: &Inputs) -> Result<Check> {
        let [x, gate_weight, up_weight] = gated_inputs(inputs, 0)?;
        let problem = GatedProblem::new(&x, &gate_weight, &up_weight, Activation::Silu)?;
        let expected = ExpectedMatmul::gated(&problem, &inputs.memory(), inputs.coverage())?;
        Ok(Box::new(move |results, memory| Ok(vec![expected.judge(&results[0], memory)?])))
    }

    fn changed(&self, change: Override) -> Result<Option<Rc<dyn Operation>>> {
        Ok(self.0.changed(change.only_type("gated_linear")?).map(|layer| Rc::new(Self(layer)) as _))
    }

    fn halved(&self) -> Option<Rc<dyn Operation>> {
        Some(Rc::new(Self(self.0.halved()?)))
    }
}

/// The mean loss. Its `backward` is both passes, since an implementation may make the gradients in either.
#[derive(Clone, Copy, Debug)]
struct LinearCrossEntropy {
    layer: Layer,
    backward: bool,
}

fn loss_problem(inputs: &Inputs, set: usize) -> Result<CrossEntropy> {
    let (x, weight, target) = (inputs.view("x", set)?, inputs.view("weight", set)?, inputs.view("target", set)?);
    CrossEntropy::new(&x, &weight, None, &target, Default::default())
}

fn scalar() -> Result<View> {
    View::contiguous("the loss", 0, DType::F32, &[])
}

impl Operation for LinearCrossEntropy {
    fn kind(&self) -> &'static str {
        LOSS.name
    }

    fn dtype(&self) -> DType {
        self.layer.dtype
    }

    fn pass(&self) -> &'static str {
        if self.backward { "backward" } else { "forward" }
    }

    fn describe(&self) -> String {
        let passes = if self.backward { "both passes of the " } else { "" };
        format!("{passes}loss {} {}", self.layer.dtype, self.layer.label())
    }

    fn fields(&self) -> Value {
        self.layer.fields()
    }

    fn work(&self) -> Result<Work> {
        if self.backward { self.layer.work(3, [2, 2, 0]) } else { self.layer.work(1, [1, 1, 0]) }
    }

    fn inputs(&self) -> Result<Vec<Input>> {
        /// A prime, which scatters the targets over the classes.
        const STEP: usize = 7919;
        let ([x, weight, _], Layer { rows, columns, .. }) = (self.layer.layouts()?, self.layer);
        let targets = move || (0..rows).flat_map(|row| ((row * STEP % columns) as i64).to_ne_bytes()).collect();
        let target = Input::given("target", View::contiguous("target", 0, DType::I64, &[rows])?, targets);
        let grad = Input { rotated: true, ..Input::given("grad", scalar()?, || 1f32.to_ne_bytes().into()) };
        let inputs = [Input::random("x", x, Distribution::Normal), Input::weight("weight", weight, 0), target];
        Ok(inputs.into_iter().chain(self.backward.then_some(grad)).collect())
    }

    fn results(&self) -> Result<Vec<View>> {
        Ok(if self.backward { self.layer.layouts()?[..2].to_vec() } else { vec![scalar()?] })
    }

    fn result_names(&self) -> &'static [&'static str] {
        if self.backward { &["dx", "dweight"] } else { &["loss"] }
    }

    fn prepare<'a>(&'a self, _mode: &str, device: &'a BenchDevice, inputs: &Inputs) -> Result<Call<'a>> {
        let sets = inputs.each_set(|set| loss_problem(inputs, set))?;
        let (workspace, loss) = (device.allocate(&sets[0].workspace_layout()?, 1)?, device.allocate(&scalar()?, 1)?);
        let layouts = sets[0].sum_layouts()?.into_iter().take(if self.backward { 2 } else { 0 });
        let sums = layouts.map(|layout| device.allocate(&layout, 1)).collect::<Result<Vec<_>>>()?;
        let epilogue = Epilogue::default().with(Captured::Scale, inputs.find("grad", 0));
        Ok(Box::new(move |caller, set, results| {
            let loss = if self.backward { loss.view(0) } else { results[0] };
            let sums = [0, 1, 2].map(|at| sums.get(at).map(|it| it.view(0)));
            // SAFETY: the contract of `Call`, and the other buffers are ours.
            unsafe {
                raw::linear_cross_entropy(caller, &sets[set], None, Loss { loss, sums, workspace: workspace.view(0) })?;
                let mut gradients = sums.iter().flatten().zip(results);
                gradients.try_for_each(|(sum, &out)| {
                    raw::elementwise(caller, sum, out.dtype, &epilogue, out, None).map(drop)
                })
            }
        }))
    }

    fn check(&self, inputs: &Inputs) -> Result<Check> {
        let expected = ExpectedCrossEntropy::new(&loss_problem(inputs, 0)?, None, &inputs.memory(), inputs.coverage())?;
        let first = usize::from(self.backward);
        Ok(Box::new(move |results, memory| {
            (first..).zip(results).map(|(which, it)| expected.judge(which, it, memory)).collect()
        }))
    }

    fn changed(&self, change: Override) -> Result<Option<Rc<dyn Operation>>> {
        let changed = match change {
            Override::Backward => (!self.backward).then_some(Self { backward: true, ..*self }),
            Override::Type(dtype) => self.layer.changed(dtype).map(|layer| Self { layer, ..*self }),
        };
        Ok(changed.map(|changed| Rc::new(changed) as _))
    }

    fn halved(&self) -> Option<Rc<dyn Operation>> {
        Some(Rc::new(Self { layer: self.layer.halved()?, ..*self }))
    }
}

/// The MLPs of Llama 3.2 1B and Llama 3 8B.
fn gated(device: Device) -> Vec<Workload> {
    let sizes = [[8192, 2048, 8192], [1, 2048, 8192], [4096, 4096, 14336], [16, 4096, 14336]];
    let layers = sizes.into_iter().map(Layer::new).take(if device == Device::Cpu { 2 } else { sizes.len() });
    layers.map(|layer| Workload::new(format!("gated_{}", layer.label()), GatedLinear(layer))).collect()
}

/// GPT-2's vocabulary, and Llama 3's. The check works out every logit in f64, which takes a while for that one.
fn loss(device: Device) -> Vec<Workload> {
    let [small, large] = [[4096, 768, 50257], [8192, 2048, 128_256]].map(Layer::new);
    let problems =
        [(small, false), (small, true), (large, true)].into_iter().take(if device == Device::Cpu { 2 } else { 3 });
    let named = |(layer, backward): (Layer, bool)| {
        let name = format!("loss_{}{}", layer.label(), if backward { "_bwd" } else { "" });
        Workload::new(name, LinearCrossEntropy { layer, backward })
    };
    problems.map(named).collect()
}
