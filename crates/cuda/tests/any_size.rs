//! Every operation's planner, over all sizes and strides that a caller can give.

use std::collections::HashSet;
use std::panic::catch_unwind;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use undivided_core::attention::{
    Backward, BackwardViews, Cache, Cached, CachedProblem, Call, Forward, KeyRange, Layout, Merge, MergeProblem,
    Offsets, Part, Problem, Saved,
};
use undivided_core::matmul::{self, Gemm};
use undivided_core::norm;
use undivided_core::rowwise::{Pass, Softmax, add_layout, softmax_layout};
use undivided_core::{DType, Result, View, ensure};
use undivided_cuda::plan::{self, Chip, Plan};

/// Draws problems. Tame ones are those of one model, whose batches and lengths change.
struct Draw {
    random: SmallRng,
    is_wild: bool,
    dtype: DType,
    chip: Chip,
}

impl Draw {
    fn new(seed: u64, is_wild: bool) -> Self {
        let mut draw = Self { random: SmallRng::seed_from_u64(seed), is_wild, dtype: DType::Bf16, chip: Chip::H100 };
        draw.dtype = draw.wildly(&[DType::Bf16, DType::F32]);
        draw.chip = draw.wildly(&[Chip::H100, Chip::RTX_4090]);
        draw
    }

    /// One of `choices`, or if tame the first.
    fn wildly<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[if self.is_wild { self.random.random_range(0..choices.len()) } else { 0 }]
    }

    fn size(&mut self, tame_bits: u32) -> usize {
        let bits = self.random.random_range(0..=tame_bits);
        let tame = self.random.random_range(1..=1 << bits);
        self.wildly(&[tame, tame, tame, 1, 1, 0, 1 << 16, (1 << 24) + 1, 1 << 28, 1 << 30])
    }

    fn typed(&mut self, dtype: DType, shape: &[usize]) -> Result<View> {
        let dense = View::contiguous("tensor", 1 << 44, dtype, shape)?;
        let mut strides = dense.strides().to_vec();
        for (stride, &extent) in strides.iter_mut().zip(shape).filter(|_| self.is_wild) {
            let any = if extent < 2 { isize::MAX } else { 8 * (1 << 20) + 8 };
            let choices = [0, 0, -*stride, any, *stride, *stride, *stride, *stride, *stride, *stride];
            *stride = choices[self.random.random_range(0..choices.len())];
        }
        View::new("tensor", dense.address + self.wildly(&[0, 0, 0, 8]), dtype, shape, &strides)
    }

    fn input(&mut self, shape: &[usize]) -> Result<View> {
        self.typed(self.dtype, shape)
    }

    fn call(&mut self) -> Result<Call> {
        let [batch, queries, keys] = [6, 15, 15].map(|bits| self.size(bits));
        let kv_heads = if self.is_wild { self.size(3) } else { 8 };
        let (heads, dim) = (kv_heads * self.wildly(&[4, 1, 1 << 12]), self.wildly(&[128, 1, 64, 512]));
        let [k, v] = [self.input(&[batch, keys, kv_heads, dim])?, self.input(&[batch, keys, kv_heads, dim])?];
        Ok(Call {
            window: self.wildly(&[[-1, 0], [-1, -1], [7, 0]]),
            ..Call::new(self.input(&[batch, queries, heads, dim])?, k, v)
        })
    }

    fn attention(&mut self) -> Result<Vec<Plan>> {
        let mut call = self.call()?;
        let (q, k) = (call.q.shape().to_vec(), call.k.shape().to_vec());
        let scores = [q[0], q[2], q[1], k[1]].map(|extent| self.wildly(&[1, extent]));
        match self.wildly(&["plain", "padded", "packed", "mask", "bias"]) {
            "padded" => {
                call.key_range = Some(self.typed(DType::I32, &q[..1]).map(|it| KeyRange { start: it, end: it })?)
            }
            "packed" => {
                [call.q, call.k, call.v] = [call.q, call.k, call.v].map(|view| view.rearranged([1, 2, 3].map(Some)));
                call.offsets = Some(self.typed(DType::I32, &q[..1]).map(|it| Offsets { queries: it, keys: it })?);
            }
            "mask" => call.mask = Some(self.typed(DType::Bool, &scores)?),
            "bias" => call.bias = Some(self.input(&scores)?),
            _ => {}
        }
        let problem = Problem::new(&call)?;
        let (out, lse) = (result(problem.output_layout())?, result(problem.lse_layout()?)?);
        let forward = plan::forward(&Forward::new(problem, &out, Some(&lse), None)?, &self.chip, true)?;
        let [dq, dk, dv] = problem.gradient_layouts().map(result);
        let dbias = call.bias.map(|bias| result(bias.dense_like(scores[3]))).transpose()?;
        let (grad, saved, dq, dk, dv) = (self.input(out.shape())?, Saved::Lse(lse), dq?, dk?, dv?);
        let views = BackwardViews { grad, out, saved, grad_lse: None, dq, dk, dv, dbias, dsinks: None };
        let backward = Backward::new(problem, &views, self.wildly(&[false, true]))?;
        Ok(vec![forward, plan::backward(&backward, &self.chip, true)?])
    }

    fn cached(&mut self) -> Result<Vec<Plan>> {
        let call = self.call()?;
        let (q, k, pages_each) = (call.q.shape(), call.k.shape(), self.size(8));
        let mut cache = Cache::new(self.typed(DType::I32, &q[..1])?);
        cache.batch_invariant = self.wildly(&[false, true]);
        if self.wildly(&[false, true]) {
            cache.pages = Some(self.typed(DType::I32, &[q[0], pages_each])?);
        }
        if self.wildly(&[false, true]) {
            [cache.new_k, cache.new_v] = [Some(self.input(&[q[0], q[1], k[2], k[3]])?); 2];
        }
        let problem = CachedProblem::new(&call, &cache)?;
        let pass = Cached::new(problem, &result(problem.attention.output_layout())?, None)?;
        Ok(vec![plan::cached(&pass, &self.chip, true)?])
    }

    fn merge(&mut self) -> Result<Vec<Plan>> {
        let q = self.call()?.q;
        let rows = [0, 2, 1].map(|axis| q.shape()[axis]);
        let (lse, count) = (self.typed(DType::F32, &rows)?, self.wildly(&[2, 1, 20]));
        let problem = MergeProblem::new(&vec![q; count], &vec![lse; count], Layout::Bshd)?;
        let merged = Part { out: result(q.dense_like(q.shape()[3]))?, lse: result(lse.dense_like(rows[2]))? };
        Ok(vec![plan::merge(&Merge::new(problem, merged)?, &self.chip)?])
    }

    fn gemm(&mut self) -> Result<Vec<Plan>> {
        let [batch, rows] = [3, 14].map(|bits| self.size(bits));
        let [depth, columns] = [13, 15].map(|bits| self.size(bits) * if self.is_wild { 1 } else { 8 });
        let b_batch = self.wildly(&[1, batch]);
        let (a, b) = (self.input(&[batch, rows, depth])?, self.input(&[b_batch, columns, depth])?);
        let problem = matmul::Problem::matmul(&a, &b.rearranged([0, 2, 1].map(Some)))?;
        Ok(vec![plan::matmul(&Gemm::new(&problem, &result(problem.output_layout()?)?)?, &self.chip, true)?])
    }

    fn rowwise(&mut self) -> Result<Vec<Plan>> {
        let shape = [4, 12, 18].map(|bits| self.size(bits));
        let broadcast = shape.map(|extent| self.wildly(&[extent, 1]));
        let (x, y) = (self.input(&shape)?, self.input(&broadcast)?);
        let options = Softmax { dim: self.wildly(&[2, 1, 0]), log: false, algorithm: None };
        let softmax = Pass::softmax(options, &x, &result(softmax_layout("x", &x)?)?)?;
        let add = Pass::add(&x, &y, &result(add_layout(&x, &y)?)?)?;
        let sums = Pass::sums(&x, &broadcast, |layout| result(*layout))?;
        [softmax, add].iter().chain(&sums).map(|pass| plan::rowwise(pass, &self.chip)).collect()
    }

    fn norm(&mut self) -> Result<Vec<Plan>> {
        let shape @ [batch, _, columns] = [4, 14, 14].map(|bits| self.size(bits));
        let of_weight = [self.wildly(&[1, batch]), 1, columns];
        let (x, weight) = (self.input(&shape)?, self.input(&of_weight)?);
        let call = norm::Call { weight: Some(weight), ..norm::Call::new(x, Some(norm::Kind::Layer), 1e-5) };
        let (out, dweight) = (result(call.output_layout()?)?, Some(result(weight.dense_like(columns))?));
        let backward = norm::Backward { grad: x, grad_sum: None, dweight, dbias: None };
        let passes = [norm::Pass::forward(&call, &out, None)?, norm::Pass::backward(&call, &backward, &out)?];
        passes.iter().map(|pass| plan::norm(pass, &self.chip)).collect()
    }
}

/// Results are allocated before a plan is made.
fn result(layout: View) -> Result<View> {
    ensure!(layout.dense_bytes() < 1 << 38, OutOfMemory, "no GPU has room for it");
    Ok(layout.at(2 << 44))
}

type Planner = fn(&mut Draw) -> Result<Vec<Plan>>;

/// Each with the most kernels that one model may come to need.
const PLANNERS: [(&str, Planner, usize); 6] = [
    ("attention", Draw::attention, 40),
    ("cached", Draw::cached, 20),
    ("merge", Draw::merge, 2),
    ("gemm", Draw::gemm, 250),
    ("rowwise", Draw::rowwise, 130),
    ("norm", Draw::norm, 400),
];

/// Tests are built with checks for overflow.
#[test]
fn any_problem_gets_a_plan_or_an_error() {
    let mut failures = Vec::new();
    for (name, planner, _) in PLANNERS {
        let mut planned = 0;
        for seed in 0..20_000 {
            match catch_unwind(|| planner(&mut Draw::new(seed, true))) {
                Ok(Ok(plans)) => {
                    planned += 1;
                    let mut launches = plans.iter().flat_map(|plan| &plan.launches);
                    if !launches.all(|launch| (1..1 << 31).contains(&launch.blocks)) {
                        failures.push(format!("{name} {seed}: a grid that the driver refuses"));
                    }
                }
                Ok(Err(_)) => {}
                Err(_) => failures.push(format!("{name} {seed}: a panic")),
            }
        }
        assert!(planned > 2000, "{name}: only {planned} problems were valid");
    }
    assert!(failures.is_empty(), "{} failures: {:?}", failures.len(), &failures[..failures.len().min(20)]);
}

#[test]
fn changing_shapes_need_a_bounded_number_of_kernels() {
    for (name, planner, most) in PLANNERS {
        let plans = (0..100_000).filter_map(|seed| planner(&mut Draw::new(seed, false)).ok()).flatten();
        let kernels: HashSet<_> = plans.flat_map(|plan| plan.launches).map(|launch| launch.kernel).collect();
        assert!((1..=most).contains(&kernels.len()), "{name} has {} kernels", kernels.len());
    }
}
