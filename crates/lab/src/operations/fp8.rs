//! `linear` of FP8 operands as an operation of the lab. The reference is exact arithmetic on them and their scales.

use std::rc::Rc;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use undivided::raw::{self, Epilogue, Operand};
use undivided::{Block, DType, Device, Result};
use undivided_core::View;
use undivided_core::matmul::{Gemm, Problem};
use undivided_core::quantized::Quantize;
use undivided_cuda::plan;
use undivided_reference::ExpectedMatmul;

use super::matmul::Matmul;
use crate::device::BenchDevice;
use crate::fields::Fields;
use crate::inputs::{Distribution, Input, Inputs};
use crate::operation::{Call, Check, Kind, Operation, Override, Rate, Suite, Work, Workload};

pub const KIND: Kind = Kind {
    name: "fp8_linear",
    suites: &[Suite { name: "fp8", about: "linear layers in FP8, with scales for rows and for blocks", make: suite }],
    read,
};

/// A name, and the blocks of x and of the weight.
type Scales = (&'static str, [[Block; 2]; 2]);
const SCALES: [Scales; 3] = [
    ("tensor", [[Block::Whole; 2]; 2]),
    ("row", [[Block::One, Block::Whole]; 2]),
    ("block", [[Block::One, Block::Of128], [Block::Of128; 2]]),
];
const INPUTS: [[&str; 2]; 2] = [["x", "x_scale"], ["weight", "weight_scale"]];

#[derive(Clone, Copy, Debug)]
struct Fp8Linear {
    /// Its type is the result's.
    gemm: Matmul,
    scales: Scales,
    /// Whether x has the result's type.
    weight_only: bool,
}

fn read(fields: &mut Fields) -> Result<Rc<dyn Operation>> {
    let sizes = [fields.required_size("rows")?, fields.required_size("inner")?, fields.required_size("columns")?];
    let gemm = Matmul::linear(fields.dtype()?.unwrap_or(DType::Bf16), sizes);
    let scales = fields.choice("scales", &SCALES.map(|scales| (scales.0, scales)))?.unwrap_or(SCALES[1]);
    Ok(Rc::new(Fp8Linear { gemm, scales, weight_only: fields.flag("weight_only")? }))
}

impl Fp8Linear {
    /// Of x or of the weight: its data, and its scale.
    fn layouts(&self, which: usize) -> Result<(View, Option<View>)> {
        let plain = View::contiguous(INPUTS[which][0], 0, self.gemm.dtype, &self.gemm.matrices()[which])?;
        let [data, scale] = Quantize::layouts(&plain, self.scales.1[which], false)?;
        Ok(if which == 0 && self.weight_only { (plain, None) } else { (data, Some(scale)) })
    }

    fn operands(&self, inputs: &Inputs, set: usize) -> Result<[Operand; 2]> {
        let [x, weight] =
            INPUTS.map(|[data, scale]| Operand::new(data, &inputs.view(data, set)?, inputs.find(scale, set).as_ref()));
        Ok([x?, weight?])
    }

    fn problem(&self, [x, weight]: [Operand; 2]) -> Result<Problem> {
        Problem::fused(x, weight, Some(self.gemm.dtype), &Epilogue::default())
    }
}

impl Operation for Fp8Linear {
    fn kind(&self) -> &'static str {
        KIND.name
    }

    fn dtype(&self) -> DType {
        self.gemm.dtype
    }

    fn multiplied_bytes(&self) -> usize {
        if self.weight_only { self.gemm.dtype.bytes() } else { 1 }
    }

    fn describe(&self) -> String {
        let operands = if self.weight_only { "an FP8 weight" } else { "FP8" };
        format!("linear {} {} from {operands} with {} scales", self.gemm.dtype, self.gemm.label(), self.scales.0)
    }

    fn fields(&self) -> Value {
        let Self { gemm: Matmul { rows, inner, columns, .. }, scales, weight_only } = *self;
        json!({"rows": rows, "inner": inner, "columns": columns, "scales": scales.0, "weight_only": weight_only})
    }

    fn work(&self) -> Result<Work> {
        let bytes: usize =
            self.inputs()?.iter().map(|it| &it.layout).chain(&self.results()?).map(View::dense_bytes).sum();
        Ok(Work { flops: self.gemm.flops() as u64, bytes: bytes as u64, rate: Rate::Flops })
    }

    fn inputs(&self) -> Result<Vec<Input>> {
        let mut inputs = Vec::new();
        for (which, [name, scale_name]) in INPUTS.into_iter().enumerate() {
            let ((data, scale), size) = (self.layouts(which)?, (self.gemm.inner as f32).powf(-0.5 * which as f32));
            let bytes = move |count: usize| {
                let mut random = SmallRng::seed_from_u64(which as u64);
                (0..count).flat_map(|_| (size * random.random_range(0.5..1.5)).to_ne_bytes()).collect()
            };
            inputs.push(Input::random(name, data, Distribution::Normal));
            inputs.extend(scale.map(|scale| Input::given(scale_name, scale, move || bytes(scale.elements()))));
        }
        Ok(inputs)
    }

    fn results(&self) -> Result<Vec<View>> {
        Ok(vec![View::contiguous("out", 0, self.gemm.dtype, &self.gemm.matrices()[2])?])
    }

    fn prepare<'a>(&'a self, _mode: &str, _device: &'a BenchDevice, inputs: &Inputs) -> Result<Call<'a>> {
        let sets = inputs.each_set(|set| self.operands(inputs, set))?;
        // SAFETY: the contract of `Call`.
        Ok(Box::new(move |caller, set, results| unsafe {
            raw::fused_linear(caller, sets[set], Some(self.gemm.dtype), &Epilogue::default(), results[0], None)
                .map(drop)
        }))
    }

    fn kernel(&self, device: &BenchDevice) -> Option<String> {
        let operand = |which| self.layouts(which).and_then(|(data, scale)| Operand::new("it", &data, scale.as_ref()));
        let problem = self.problem([operand(0).ok()?, operand(1).ok()?]).ok()?;
        let gemm = Gemm::new(&problem, &self.results().ok()?[0].at(1 << 60)).ok()?;
        plan::matmul_estimate(&gemm, device.gpu()?.gpu().chip()).ok().map(|estimate| estimate.kernel)
    }

    fn check(&self, inputs: &Inputs) -> Result<Check> {
        let expected =
            ExpectedMatmul::new(&self.problem(self.operands(inputs, 0)?)?, &inputs.memory(), inputs.coverage())?;
        Ok(Box::new(move |results, memory| Ok(vec![expected.judge(&results[0], memory)?])))
    }

    fn changed(&self, change: Override) -> Result<Option<Rc<dyn Operation>>> {
        let dtype = change.only_type("fp8_linear")?;
        Ok((dtype != self.gemm.dtype).then(|| Rc::new(Self { gemm: Matmul { dtype, ..self.gemm }, ..*self }) as _))
    }

    fn halved(&self) -> Option<Rc<dyn Operation>> {
        Some(Rc::new(Self { gemm: self.gemm.with_half_the_work()?, ..*self }))
    }
}

/// Squares, the layers of Flux and of Llama 3 8B, and decoding.
fn suite(device: Device) -> Vec<Workload> {
    let large =
        [[4096; 3], [8192; 3], [4608, 3072, 12_288], [4608, 15_360, 3072], [2048, 4096, 6144], [16, 8192, 8192]];
    let sizes = if device == Device::Cpu { &[[512; 3], [16, 1024, 1024]][..] } else { &large };
    let both = SCALES[1..].iter().flat_map(|&scales| sizes.iter().map(move |&sizes| (sizes, scales, false)));
    let workload = |(sizes, scales, weight_only): (_, Scales, _)| {
        let (gemm, suffix) = (Matmul::linear(DType::Bf16, sizes), if weight_only { "_weight_only" } else { "" });
        Workload::new(format!("fp8_{}_{}{suffix}", scales.0, gemm.label()), Fp8Linear { gemm, scales, weight_only })
    };
    both.chain([(sizes[sizes.len() - 1], SCALES[2], true)]).map(workload).collect()
}
