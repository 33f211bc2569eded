//! The forward pass of `experts` as an operation of the lab.

use std::collections::HashSet;
use std::rc::Rc;

use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use serde_json::{Value, json};
use undivided::{Activation, DType, Device, Result, raw};
use undivided_core::{View, ensure};
use undivided_reference::ExpectedExperts;

use crate::device::BenchDevice;
use crate::fields::Fields;
use crate::inputs::{Distribution, Input, Inputs};
use crate::operation::{Call, Check, Kind, Operation, Override, Rate, Suite, Work, Workload, halve_largest};

pub const KIND: Kind = Kind {
    name: "experts",
    suites: &[Suite { name: "experts", about: "a mixture of experts, from one token to a long prompt", make: suite }],
    read: |fields| Ok(Rc::new(Experts::read(fields)?)),
};
const NAMES: [&str; 5] = ["x", "gate_up_weight", "down_weight", "expert_ids", "expert_weights"];
/// With fewer rows than this for each expert, the time goes to reading the weights.
const COMPUTE_BOUND_ROWS: usize = 128;
/// Far beyond any model. Each takes host memory beside the tensors.
const MAX_EXPERTS: usize = 1 << 20;

/// With SiLU. Each token chooses different experts at random.
#[derive(Clone, Copy, Debug)]
struct Experts {
    dtype: DType,
    tokens: usize,
    experts: usize,
    top_k: usize,
    hidden: usize,
    intermediate: usize,
}

impl Experts {
    fn read(fields: &mut Fields) -> Result<Self> {
        let (tokens, experts) = (fields.required_size("tokens")?, fields.required_size("experts")?);
        let (top_k, hidden) = (fields.required_size("top_k")?, fields.required_size("hidden")?);
        ensure!(experts <= MAX_EXPERTS, Value, "expected at most {MAX_EXPERTS} experts, got {experts}");
        ensure!(top_k <= experts, Value, "expected top_k of at most {experts}, got {top_k}");
        let (intermediate, dtype) = (fields.required_size("intermediate")?, fields.dtype()?.unwrap_or(DType::Bf16));
        Ok(Self { dtype, tokens, experts, top_k, hidden, intermediate })
    }

    /// In the order of [`NAMES`].
    fn layouts(&self) -> Result<[View; 5]> {
        let Self { dtype, tokens, experts, top_k, hidden, intermediate } = *self;
        Ok([
            View::contiguous(NAMES[0], 0, dtype, &[tokens, hidden])?,
            View::contiguous(NAMES[1], 0, dtype, &[experts, intermediate.saturating_mul(2), hidden])?,
            View::contiguous(NAMES[2], 0, dtype, &[experts, hidden, intermediate])?,
            View::contiguous(NAMES[3], 0, DType::I64, &[tokens, top_k])?,
            View::contiguous(NAMES[4], 0, DType::F32, &[tokens, top_k])?,
        ])
    }

    /// Each token's choices.
    fn routing(self) -> impl Iterator<Item = Vec<i64>> {
        let (mut random, mut all) = (SmallRng::seed_from_u64(0), (0..self.experts as i64).collect::<Vec<_>>());
        (0..self.tokens).map(move |_| all.partial_shuffle(&mut random, self.top_k).0.to_vec())
    }

    /// The experts that any token chooses.
    fn chosen(&self) -> usize {
        let (mut seen, mut routing) = (HashSet::new(), self.routing());
        while seen.len() < self.experts
            && let Some(ids) = routing.next()
        {
            seen.extend(ids);
        }
        seen.len()
    }
}

fn problem(inputs: &Inputs, set: usize) -> Result<raw::Experts> {
    let [x, first, second, ids, weights] = NAMES.map(|name| inputs.view(name, set));
    Ok(raw::Experts::new([x?, first?, second?, ids?, weights?], Activation::Silu.into()))
}

impl Operation for Experts {
    fn kind(&self) -> &'static str {
        KIND.name
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn describe(&self) -> String {
        let Self { dtype, tokens, experts, top_k, hidden, intermediate } = *self;
        format!("{top_k} of {experts} experts {dtype} {hidden}x{intermediate}, {tokens} tokens")
    }

    fn fields(&self) -> Value {
        let Self { tokens, experts, top_k, hidden, intermediate, .. } = *self;
        json!({"tokens": tokens, "experts": experts, "top_k": top_k, "hidden": hidden, "intermediate": intermediate})
    }

    fn work(&self) -> Result<Work> {
        let [x, first, second, ids, _] = self.layouts()?;
        let flops = 6.0 * [ids.elements(), self.hidden, self.intermediate].map(|it| it as f64).iter().product::<f64>();
        let bytes = 2 * x.dense_bytes() + (first.dense_bytes() + second.dense_bytes()) / self.experts * self.chosen();
        let rate = if ids.elements() < COMPUTE_BOUND_ROWS * self.experts { Rate::Bytes } else { Rate::Flops };
        Ok(Work { flops: flops as u64, bytes: bytes as u64, rate })
    }

    fn inputs(&self) -> Result<Vec<Input>> {
        let ([x, first, second, ids, weights], problem) = (self.layouts()?, *self);
        Ok(vec![
            Input::random(NAMES[0], x, Distribution::Normal),
            Input::weight(NAMES[1], first, 0),
            Input::weight(NAMES[2], second, 1),
            Input::given(NAMES[3], ids, move || problem.routing().flatten().flat_map(i64::to_ne_bytes).collect()),
            Input::random(NAMES[4], weights, Distribution::Uniform),
        ])
    }

    fn results(&self) -> Result<Vec<View>> {
        Ok(vec![self.layouts()?[0]])
    }

    fn prepare<'a>(&'a self, _mode: &str, device: &'a BenchDevice, inputs: &Inputs) -> Result<Call<'a>> {
        let sets = inputs.each_set(|set| problem(inputs, set))?;
        let workspace = device.allocate(&raw::experts_workspace(&sets[0])?, 1)?;
        Ok(Box::new(move |caller, set, results| {
            // SAFETY: the contract of `Call`, and the workspace is ours.
            unsafe { raw::experts(caller, &sets[set], results[0], None, workspace.view(0)) }.map(drop)
        }))
    }

    fn check(&self, inputs: &Inputs) -> Result<Check> {
        let expected = ExpectedExperts::new(&problem(inputs, 0)?, None, &inputs.memory(), inputs.coverage())?;
        Ok(Box::new(move |results, memory| Ok(vec![expected.judge_output(&results[0], memory)?])))
    }

    fn changed(&self, change: Override) -> Result<Option<Rc<dyn Operation>>> {
        let dtype = change.only_type("experts")?;
        Ok((dtype != self.dtype).then(|| Rc::new(Self { dtype, ..*self }) as _))
    }

    fn halved(&self) -> Option<Rc<dyn Operation>> {
        let mut half = *self;
        halve_largest([&mut half.intermediate, &mut half.hidden, &mut half.tokens])?;
        Some(Rc::new(half))
    }
}

/// Qwen3-30B-A3B's block, or on a CPU a small one.
fn suite(device: Device) -> Vec<Workload> {
    let (counts, [experts, top_k, hidden, intermediate]) = match device {
        Device::Cpu => (&[1, 256][..], [16, 4, 512, 256]),
        _ => (&[1, 8, 64, 1024, 8192][..], [128, 8, 2048, 768]),
    };
    let workload = |&tokens: &usize| {
        let block = Experts { dtype: DType::Bf16, tokens, experts, top_k, hidden, intermediate };
        Workload::new(format!("experts_e{experts}_t{tokens}"), block)
    };
    counts.iter().map(workload).collect()
}
