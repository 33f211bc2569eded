//! GEMM, forward and backward, as one of the lab's operations.

use std::rc::Rc;

use serde_json::{Value, json};
use undivided::{DType, Device, Error, ErrorKind, Result, raw};
use undivided_core::View;
use undivided_core::matmul::{Gemm, Problem};
use undivided_cuda::plan::{self, Chip, Estimate};
use undivided_reference::{ExpectedMatmul, Finding};

use crate::device::BenchDevice;
use crate::fields::Fields;
use crate::inputs::{Distribution, Input, Inputs};
use crate::operation::{Call, Check, Kind, Operation, Override, Rate, Suite, Work, Workload, halve_largest};

pub const KIND: Kind = Kind {
    name: "matmul",
    suites: &[
        Suite { name: "sizing", about: "two projections to q, k and v, from TransformerSizing", make: sizing },
        Suite { name: "matmul", about: "squares, a vocabulary of 50,257, few rows and float32", make: matmul },
    ],
    read,
};

const INPUTS: [&str; 3] = ["a", "b", "grad"];
/// A CPU's GEMMs are not scaled below 2048³, since they run faster than its attention.
const CPU_FLOPS: f64 = (2u64 << 33) as f64;

/// (batch, rows, inner) times (batch, inner, columns). A batch of one has no axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matmul {
    pub dtype: DType,
    pub batch: usize,
    pub rows: usize,
    pub inner: usize,
    pub columns: usize,
    /// Whether `b` is stored as (columns, inner), like a layer's weight.
    pub transposed: bool,
    /// Whether `a` is stored as (inner, rows), as for a weight's gradient.
    pub transposed_a: bool,
    pub backward: bool,
}

impl Matmul {
    pub fn new(dtype: DType, [rows, inner, columns]: [usize; 3]) -> Self {
        Self { dtype, batch: 1, rows, inner, columns, transposed: false, transposed_a: false, backward: false }
    }

    /// That of a linear layer of these sizes.
    pub fn weight_gradient(dtype: DType, [rows, inner, columns]: [usize; 3]) -> Self {
        Self { transposed_a: true, ..Self::new(dtype, [columns, rows, inner]) }
    }

    pub fn linear(dtype: DType, sizes: [usize; 3]) -> Self {
        Self { transposed: true, ..Self::new(dtype, sizes) }
    }

    /// The FLOPs of the forward pass.
    pub fn flops(&self) -> f64 {
        2.0 * [self.batch, self.rows, self.inner, self.columns].map(|size| size as f64).iter().product::<f64>()
    }

    /// `None` if it is small enough for a CPU.
    pub fn with_half_the_work(&self) -> Option<Self> {
        let mut smaller = *self;
        halve_largest([&mut smaller.batch])
            .or_else(|| halve_largest([&mut smaller.columns, &mut smaller.inner, &mut smaller.rows]))?;
        (self.flops() > CPU_FLOPS).then_some(smaller)
    }

    /// As in `8x512x64x512`.
    pub fn label(&self) -> String {
        let batch = if self.batch > 1 { format!("{}x", self.batch) } else { String::new() };
        format!("{batch}{}x{}x{}", self.rows, self.inner, self.columns)
    }

    /// The rows and columns of `a`, `b` and the result, as they are stored.
    pub fn matrices(&self) -> [[usize; 2]; 3] {
        let Self { rows, inner, columns, .. } = *self;
        let a = if self.transposed_a { [inner, rows] } else { [rows, inner] };
        [a, if self.transposed { [columns, inner] } else { [inner, columns] }, [rows, columns]]
    }

    /// The layouts of `a`, `b` and the result, at addresses that don't overlap.
    fn layouts(&self) -> Result<[View; 3]> {
        let layout = |which: usize| {
            let [rows, columns] = self.matrices()[which];
            let shape = &[self.batch, rows, columns][usize::from(self.batch == 1)..];
            let view = View::contiguous(["a", "b", "the result"][which], (which as u64) << 60, self.dtype, shape);
            view.map_err(|error| Error::new(ErrorKind::OutOfMemory, error.to_string()))
        };
        Ok([layout(0)?, layout(1)?, layout(2)?])
    }

    /// The left and right operands of the GEMM, or of the two that give the gradients of `a` and `b`.
    fn operands(&self, [a, b, grad]: [View; 3]) -> Vec<(View, View)> {
        let a = if self.transposed_a { a.transposed() } else { a };
        let b = if self.transposed { b.transposed() } else { b };
        if !self.backward {
            return vec![(a, b)];
        }
        let for_db = if self.transposed { (grad.transposed(), a) } else { (a.transposed(), grad) };
        vec![if self.transposed_a { (b, grad.transposed()) } else { (grad, b.transposed()) }, for_db]
    }

    fn placed(&self, inputs: &Inputs, set: usize) -> Result<Vec<(View, View)>> {
        let layouts = self.layouts()?;
        Ok(self.operands(std::array::from_fn(|which| inputs.find(INPUTS[which], set).unwrap_or(layouts[which]))))
    }

    /// The planner's estimate for each of its GEMMs.
    pub fn estimates(&self, chip: &Chip) -> Result<Vec<Estimate>> {
        let estimate = |(a, b): &(View, View)| {
            let problem = &Problem::matmul(a, b)?;
            plan::matmul_estimate(&Gemm::new(problem, &problem.output_layout()?.at(3 << 60))?, chip)
        };
        self.operands(self.layouts()?).iter().map(estimate).collect()
    }
}

impl Operation for Matmul {
    fn kind(&self) -> &'static str {
        KIND.name
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn pass(&self) -> &'static str {
        if self.backward { "backward" } else { "forward" }
    }

    fn describe(&self) -> String {
        let batch = if self.batch > 1 { format!("{}, ", self.batch) } else { String::new() };
        let [a, b, _] = self.matrices().map(|[rows, columns]| format!("({batch}{rows}, {columns})"));
        let [of_a, of_b] = [self.transposed_a, self.transposed].map(|it| if it { " transposed" } else { "" });
        format!("{} {} {a}{of_a} by {b}{of_b}", self.pass(), self.dtype)
    }

    fn fields(&self) -> Value {
        let Self { batch, rows, inner, columns, transposed, .. } = self;
        let mut fields =
            json!({"batch": batch, "rows": rows, "inner": inner, "columns": columns, "transposed": transposed});
        if self.transposed_a {
            fields["transposed_a"] = true.into();
        }
        fields
    }

    fn work(&self) -> Result<Work> {
        let [a, b, out] = self.matrices().map(|[rows, columns]| rows as f64 * columns as f64);
        let passes = 1.0 + f64::from(self.backward);
        let bytes = (passes * (a + b) + out) * (self.batch * self.dtype.bytes()) as f64;
        Ok(Work { flops: (passes * self.flops()) as u64, bytes: bytes as u64, rate: Rate::Flops })
    }

    fn inputs(&self) -> Result<Vec<Input>> {
        let inputs = INPUTS.into_iter().zip(self.layouts()?).take(2 + usize::from(self.backward));
        Ok(inputs.map(|(name, layout)| Input::random(name, layout.at(0), Distribution::Normal)).collect())
    }

    fn results(&self) -> Result<Vec<View>> {
        Ok(self.layouts()?.map(|layout| layout.at(0))[if self.backward { 0..2 } else { 2..3 }].to_vec())
    }

    fn result_names(&self) -> &'static [&'static str] {
        if self.backward { &["da", "db"] } else { &["out"] }
    }

    fn prepare<'a>(&'a self, _mode: &str, _: &'a BenchDevice, inputs: &Inputs) -> Result<Call<'a>> {
        let sets = inputs.each_set(|set| self.placed(inputs, set))?;
        Ok(Box::new(move |caller, set, results| {
            // SAFETY: the contract of `Call`.
            sets[set].iter().zip(results).try_for_each(|((a, b), &out)| unsafe { raw::matmul(caller, a, b, out) })
        }))
    }

    fn kernel(&self, device: &BenchDevice) -> Option<String> {
        let Some(stream) = device.gpu() else { return Some(format!("matmul_{}", device.path)) };
        let estimates = self.estimates(stream.gpu().chip()).ok()?;
        Some(estimates.into_iter().map(|estimate| estimate.kernel).collect::<Vec<_>>().join(" + "))
    }

    fn check(&self, inputs: &Inputs) -> Result<Check> {
        let expect =
            |(a, b): &(View, View)| ExpectedMatmul::new(&Problem::matmul(a, b)?, &inputs.memory(), inputs.coverage());
        let expected = self.placed(inputs, 0)?.iter().map(expect).collect::<Result<Vec<_>>>()?;
        let names = self.result_names();
        Ok(Box::new(move |results, memory| {
            let judge = |at: usize| {
                let finding = expected[at].judge(&results[at], memory)?;
                let failure = finding.failure.as_ref().map(|failure| failure.replacen("out", names[at], 1));
                Ok(Finding { failure, ..finding })
            };
            (0..names.len()).map(judge).collect()
        }))
    }

    fn changed(&self, change: Override) -> Result<Option<Rc<dyn Operation>>> {
        let changed = match change {
            Override::Backward => Self { backward: true, ..*self },
            Override::Type(dtype) => Self { dtype, ..*self },
        };
        Ok((changed != *self).then(|| Rc::new(changed) as _))
    }

    fn halved(&self) -> Option<Rc<dyn Operation>> {
        Some(Rc::new(self.with_half_the_work()?))
    }
}

fn read(fields: &mut Fields) -> Result<Rc<dyn Operation>> {
    Ok(Rc::new(Matmul {
        batch: fields.size("batch")?.unwrap_or(1),
        rows: fields.required_size("rows")?,
        inner: fields.required_size("inner")?,
        columns: fields.required_size("columns")?,
        transposed: fields.flag("transposed")?,
        transposed_a: fields.flag("transposed_a")?,
        dtype: fields.dtype()?.unwrap_or(DType::Bf16),
        backward: fields.backward()?,
    }))
}

fn sizing(_: Device) -> Vec<Workload> {
    let projection = |hidden| Matmul::linear(DType::F16, [8192, hidden, 3 * hidden]);
    [9408, 9472].map(|hidden| Workload::new(format!("sizing_qkv_{hidden}"), projection(hidden))).into()
}

fn matmul(device: Device) -> Vec<Workload> {
    let (dtype, squares, single, [tokens, hidden], wide): (_, &[usize], _, _, _) = match device {
        Device::Cpu => (DType::Bf16, &[1024, 2048], 2048, [256, 256], 2048),
        _ => (DType::F16, &[1024, 2048, 4096, 8192], 4096, [8192, 2560], 8192),
    };
    let mut gemms: Vec<_> =
        squares.iter().map(|&size| (format!("square_{size}"), Matmul::new(dtype, [size; 3]))).collect();
    let logits = |vocab| Matmul::linear(dtype, [tokens, hidden, vocab]);
    gemms.extend([50257, 50304].map(|vocab| (format!("vocab_{vocab}"), logits(vocab))));
    gemms.push(("vocab_50257_bwd".into(), Matmul { backward: true, ..logits(50257) }));
    gemms.extend([1, 4, 16].map(|rows| (format!("rows_{rows}"), Matmul::linear(dtype, [rows, wide, wide]))));
    gemms.push((format!("float32_{single}"), Matmul::new(DType::F32, [single; 3])));
    gemms.into_iter().map(|(name, gemm)| Workload::new(format!("matmul_{name}"), gemm)).collect()
}
