//! `grouped_matmul` as an operation of the lab.

use std::rc::Rc;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use undivided::{DType, Device, Result, raw};
use undivided_core::matmul::{GroupedProblem, MAX_SIZE};
use undivided_core::{View, ensure};
use undivided_cuda::plan;
use undivided_reference::ExpectedGrouped;

use crate::device::BenchDevice;
use crate::fields::Fields;
use crate::inputs::{Distribution, Input, Inputs};
use crate::operation::{Call, Check, Kind, Operation, Override, Rate, Suite, Work, Workload, halve_largest};

pub const KIND: Kind = Kind {
    name: "grouped_matmul",
    suites: &[Suite {
        name: "grouped",
        about: "experts' GEMMs on ragged groups, and their weights' gradients",
        make: suite,
    }],
    read: |fields| Ok(Rc::new(Grouped::read(fields)?)),
};

/// A linear layer for each group, with weights of (groups, columns, inner).
#[derive(Clone, Copy, Debug)]
struct Grouped {
    dtype: DType,
    groups: usize,
    /// Of all groups together.
    rows: usize,
    inner: usize,
    columns: usize,
    /// Whether it is the weights' gradient instead.
    weight_gradient: bool,
}

impl Grouped {
    fn read(fields: &mut Fields) -> Result<Self> {
        let (groups, rows) = (fields.required_size("groups")?, fields.required_size("rows")?);
        ensure!(rows <= MAX_SIZE, Value, "expected at most {MAX_SIZE} rows, got {rows}");
        let (inner, columns) = (fields.required_size("inner")?, fields.required_size("columns")?);
        let (dtype, weight_gradient) = (fields.dtype()?.unwrap_or(DType::Bf16), fields.flag("weight_gradient")?);
        Ok(Self { dtype, groups, rows, inner, columns, weight_gradient })
    }

    /// Of a, b and the result, as they are stored.
    fn layouts(&self) -> Result<[View; 3]> {
        let Self { dtype, groups, rows, inner, columns, .. } = *self;
        let x = View::contiguous("a", 0, dtype, &[rows, inner])?;
        let weight = View::contiguous("b", 0, dtype, &[groups, columns, inner])?;
        let y = View::contiguous("out", 0, dtype, &[rows, columns])?;
        Ok(if self.weight_gradient { [y, x, weight] } else { [x, weight, y] })
    }

    /// The groups' sizes are spread evenly from a half of their mean to one and a half.
    fn offsets(&self) -> Vec<u8> {
        let (mut random, mut end) = (SmallRng::seed_from_u64(0), 0.0);
        let mut next = |_| {
            end += random.random_range(0.5..1.5);
            end
        };
        let ends: Vec<f64> = (0..self.groups).map(&mut next).collect();
        ends.iter().flat_map(|own| ((own / end * self.rows as f64).round() as i32).to_ne_bytes()).collect()
    }

    fn offsets_layout(&self) -> Result<View> {
        View::contiguous("offsets", 0, DType::I32, &[self.groups])
    }

    /// The stored tensors as the call's arguments.
    fn oriented(&self, a: View, b: View, offsets: View) -> [View; 3] {
        match self.weight_gradient {
            true => [a.transposed(), b, offsets],
            false => [a, b.transposed(), offsets],
        }
    }

    fn operands(&self, inputs: &Inputs, set: usize) -> Result<[View; 3]> {
        Ok(self.oriented(inputs.view("a", set)?, inputs.view("b", set)?, inputs.view("offsets", set)?))
    }

    fn label(&self) -> String {
        format!("g{}_{}x{}x{}", self.groups, self.rows, self.inner, self.columns)
    }
}

impl Operation for Grouped {
    fn kind(&self) -> &'static str {
        KIND.name
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn describe(&self) -> String {
        let what = if self.weight_gradient { "the weights' gradient of a " } else { "" };
        format!("{what}grouped GEMM {} {}", self.dtype, self.label())
    }

    fn fields(&self) -> Value {
        let Self { groups, rows, inner, columns, weight_gradient, .. } = *self;
        json!({"groups": groups, "rows": rows, "inner": inner, "columns": columns, "weight_gradient": weight_gradient})
    }

    fn work(&self) -> Result<Work> {
        let flops = [2, self.rows, self.inner, self.columns].map(|factor| factor as f64).iter().product::<f64>();
        let bytes: usize = self.layouts()?.iter().map(View::dense_bytes).sum();
        Ok(Work { flops: flops as u64, bytes: bytes as u64, rate: Rate::Flops })
    }

    fn sequences(&self) -> usize {
        self.groups
    }

    fn inputs(&self) -> Result<Vec<Input>> {
        let ([a, b, _], problem) = (self.layouts()?, *self);
        let offsets = Input::given("offsets", self.offsets_layout()?, move || problem.offsets());
        Ok(vec![Input::random("a", a, Distribution::Normal), Input::weight("b", b, 0), offsets])
    }

    fn results(&self) -> Result<Vec<View>> {
        Ok(vec![self.layouts()?[2]])
    }

    fn prepare<'a>(&'a self, _mode: &str, _device: &'a BenchDevice, inputs: &Inputs) -> Result<Call<'a>> {
        let sets = inputs.each_set(|set| self.operands(inputs, set))?;
        // SAFETY: the contract of `Call`.
        Ok(Box::new(move |caller, set, results| unsafe {
            let [a, b, offsets] = &sets[set];
            raw::grouped_matmul(caller, [a.into(), b.into()], offsets, results[0])
        }))
    }

    fn kernel(&self, device: &BenchDevice) -> Option<String> {
        let ([a, b, out], chip) = (self.layouts().ok()?, device.gpu()?.gpu().chip());
        let [a, b, offsets] = self.oriented(a, b.at(1 << 50), self.offsets_layout().ok()?.at(2 << 50));
        let gemm = GroupedProblem::new(&a, &b, &offsets).ok()?.with_results(&out.at(3 << 50), None).ok()?;
        plan::matmul_estimate(&gemm, chip).ok().map(|estimate| estimate.kernel)
    }

    fn check(&self, inputs: &Inputs) -> Result<Check> {
        let [a, b, offsets] = self.operands(inputs, 0)?;
        let expected =
            ExpectedGrouped::new(&GroupedProblem::new(&a, &b, &offsets)?, &inputs.memory(), inputs.coverage())?;
        Ok(Box::new(move |results, memory| Ok(expected.judge(&results[0], memory)?.into_iter().collect())))
    }

    fn changed(&self, change: Override) -> Result<Option<Rc<dyn Operation>>> {
        Ok(match change {
            Override::Type(dtype) => (dtype != self.dtype).then(|| Rc::new(Self { dtype, ..*self }) as _),
            Override::Backward => {
                (!self.weight_gradient).then(|| Rc::new(Self { weight_gradient: true, ..*self }) as _)
            }
        })
    }

    fn halved(&self) -> Option<Rc<dyn Operation>> {
        let mut half = *self;
        halve_largest([&mut half.inner, &mut half.columns, &mut half.rows])?;
        Some(Rc::new(half))
    }
}

/// Qwen3-30B-A3B's two layers from decoding to training, gpt-oss-20b's first, and Mixtral's.
fn suite(device: Device) -> Vec<Workload> {
    let large = [
        [128, 512, 2048, 1536],
        [128, 8192, 2048, 1536],
        [128, 65_536, 2048, 1536],
        [128, 65_536, 768, 2048],
        [32, 32_768, 2880, 5760],
        [8, 16_384, 4096, 14_336],
    ];
    let small = [[32, 128, 512, 256], [16, 2048, 512, 256]];
    let sizes = if device == Device::Cpu { &small[..] } else { &large };
    let workload = |(&[groups, rows, inner, columns], weight_gradient): (&[usize; 4], bool)| {
        let grouped = Grouped { dtype: DType::Bf16, groups, rows, inner, columns, weight_gradient };
        Workload::new(format!("grouped_{}{}", grouped.label(), if weight_gradient { "_dw" } else { "" }), grouped)
    };
    let gradients = sizes[1..].iter().map(|sizes| (sizes, true));
    sizes.iter().map(|sizes| (sizes, false)).chain(gradients).map(workload).collect()
}
