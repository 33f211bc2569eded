//! Problems for every way of planning, the larger ones later. All have ragged tiles, and those with lengths also have empty
//! sequences and tiles of one step.

use undivided_cases::functions::{Blocks, Functions};
use undivided_core::attention::{
    Backward, BackwardViews, Cache, CacheScales, CacheWrite, Cached, CachedProblem, Call, Causal, Forward, KeyRange,
    Layout, Merge, MergeBackward, MergeProblem, Offsets, Part, Saved, Seed, mask_blocks,
};
use undivided_core::cross_entropy::{self, Options, Outputs};
use undivided_core::matmul::{Activation, Captured, Epilogue, GatedProblem, Gemm};
use undivided_core::rowwise::{Pass, Softmax};
use undivided_core::{DType, Result, View, attention, matmul, norm};
use undivided_cuda::plan::{self, Chip, Plan};

use super::tensors::Tensors;

pub const BF16: DType = DType::Bf16;

type Planner = dyn Fn(&mut Tensors, &Chip, bool) -> Result<Vec<Plan>>;

pub struct Problem {
    pub name: String,
    /// The last is repeated. The others make its inputs.
    pub plans: Box<Planner>,
}

pub fn problem(name: String, plans: impl Fn(&mut Tensors, &Chip, bool) -> Result<Vec<Plan>> + 'static) -> Problem {
    Problem { name, plans: Box::new(plans) }
}

/// Of `count` sequences, each at most `most`.
fn lengths(count: usize, most: usize) -> Vec<usize> {
    (0..count).map(|at| [most, 0, 1, most * 2 / 3, 17.min(most)][at % 5]).collect()
}

fn offsets(lengths: &[usize]) -> impl Iterator<Item = usize> {
    (0..=lengths.len()).map(|count| lengths[..count].iter().sum())
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Plain,
    Causal,
    Dropout,
    Capped,
    Padded,
    Packed,
    Masked,
    /// With the gradient of a bias that all heads share.
    Biased,
    /// A float mask, whose blocks can be skipped.
    FloatMask,
    /// A mask function that all heads share, under a block mask.
    Sparse,
    /// A mask function and a block mask for each head.
    SparsePerHead,
    /// A score function that reads a table, which gets its gradient in a deterministic pass.
    Table,
}

/// `deterministic` is `None` for the forward pass.
fn attend(sizes: [usize; 5], dim: usize, form: Form, deterministic: Option<bool>) -> Problem {
    attend_in(16, sizes, dim, form, deterministic)
}

fn attend_in(bits: usize, sizes: [usize; 5], dim: usize, form: Form, deterministic: Option<bool>) -> Problem {
    let name = format!("{bits}-bit attention {sizes:?}, dim {dim}, {form:?}, {deterministic:?}");
    problem(name, move |tensors, chip, flags| {
        let [batch, queries, keys, heads, kv_heads] = sizes;
        let sides = [queries, keys].map(|most| lengths(if form == Form::Packed { 2 * batch + 3 } else { batch }, most));
        let mut tokens = |side: usize, heads| match form {
            Form::Packed => tensors.random(BF16, &[sides[side].iter().sum::<usize>() + 3, heads, dim]),
            _ => tensors.random(BF16, &[batch, [queries, keys][side], heads, dim]),
        };
        let (mut call, grad) =
            (Call::new(tokens(0, heads)?, tokens(1, kv_heads)?, tokens(1, kv_heads)?), tokens(0, heads)?);
        match form {
            Form::Plain => {}
            Form::Causal => call.causal = Causal::BottomRight,
            Form::Dropout => (call.dropout, call.seed) = (0.1, Some(Seed::Value(1))),
            Form::Capped => call.softcap = Some(3.0),
            Form::Padded => {
                call.key_range = Some(KeyRange {
                    start: tensors.integers(&[batch], [0])?,
                    end: tensors.integers(&[batch], sides[1].clone())?,
                })
            }
            Form::Packed => {
                let [first, second] = sides.each_ref().map(|side| tensors.integers(&[side.len() + 1], offsets(side)));
                call.offsets = Some(Offsets { queries: first?, keys: second? });
            }
            Form::Masked => {
                let sees = |at: usize| f64::from((at / keys).abs_diff(at % keys) < 300 && at / keys / 128 != 1);
                call.mask =
                    Some(tensors.given(DType::Bool, &[queries, keys], || (0..queries * keys).map(sees).collect())?);
            }
            Form::FloatMask => {
                let bias = |at: usize| if (at / keys).abs_diff(at % keys) < 300 { 0.0 } else { -1e30 };
                call.bias = Some(tensors.given(BF16, &[queries, keys], || (0..queries * keys).map(bias).collect())?);
            }
            Form::Biased => call.bias = Some(tensors.random(BF16, &[queries, keys])?),
            Form::Sparse | Form::SparsePerHead | Form::Table => {
                let (scores, is_per_head) = ([batch, heads, queries, keys], form == Form::SparsePerHead);
                let name = if form == Form::Table {
                    "table"
                } else {
                    ["documents", "window_per_head"][usize::from(is_per_head)]
                };
                let mut all = Functions::score_mods(scores).into_iter().chain(Functions::mask_mods(scores));
                let (_, functions) = all.find(|(own, _)| *own == name).unwrap();
                let learned = u32::from(form == Form::Table && deterministic == Some(true));
                call.functions.insert(functions.placed(|tensor| tensors.operand(tensor))?).learned = learned;
                let blocks = (form != Form::Table).then_some(Blocks { size: [128, 64], is_per_head });
                call.block_mask = blocks.map(|it| it.placed(scores, |list| tensors.operand(list))).transpose()?;
            }
        }
        let problem = attention::Problem::new(&Call { allows_8_bits: bits == 8, ..call })?;
        let out = tensors.result(problem.output_layout())?;
        let statistics = deterministic.map(|_| tensors.result(problem.statistics_layout()?)).transpose()?;
        let pass = Forward::new(problem, &out, None, statistics.as_ref())?;
        let forward = plan::forward_preferring_8_bits(&pass, chip, flags)?;
        let Some((deterministic, statistics)) = deterministic.zip(statistics) else { return Ok(vec![forward]) };
        tensors.results.clear();
        let [dq, dk, dv] = problem.gradient_layouts().map(|layout| tensors.result(layout));
        let dbias = call.bias.filter(|_| deterministic).map(|bias| tensors.result(bias)).transpose()?;
        let (saved, [dq, dk, dv]) = (Saved::Statistics(statistics), [dq?, dk?, dv?]);
        let views = BackwardViews { grad, out, saved, grad_lse: None, dq, dk, dv, dbias, dsinks: None };
        let mut pass = Backward::new(problem, &views, deterministic)?;
        if form == Form::Table && deterministic {
            pass.add_captured_gradients(&[tensors.result(problem.captured_gradient_layout(0)?)?])?;
        }
        Ok(vec![forward, plan::backward(&pass, chip, flags)?])
    })
}

/// `sizes` are sequences, queries, capacity, heads and KV heads. Dim 576 is MLA.
fn serve(
    sizes: [usize; 5],
    (dim, stored): (usize, DType),
    page_size: Option<usize>,
    is_packed: bool,
    batch_invariant: bool,
) -> Problem {
    let name = format!(
        "cache of {stored} {sizes:?}, dim {dim}, pages {page_size:?}, packed {is_packed}, invariant {batch_invariant}"
    );
    problem(name, move |tensors, chip, flags| {
        let [sequences, queries, capacity, heads, kv_heads] = sizes;
        let (size, counts) = (page_size.unwrap_or(capacity), lengths(sequences, queries));
        let entries = capacity.div_ceil(size);
        let k = tensors.random(stored, &[sequences * entries, size, kv_heads, dim])?;
        let mla = View::new("v", k.address, stored, &[sequences * entries, size, kv_heads, 512], k.strides())?;
        let v = if dim == 576 { mla } else { tensors.random(stored, k.shape())? };
        let mut tokens = |heads| match is_packed {
            true => tensors.random(BF16, &[counts.iter().sum::<usize>() + 2, heads, dim]),
            false => tensors.random(BF16, &[sequences, queries, heads, dim]),
        };
        let (q, new) = (tokens(heads)?, Some(tokens(kv_heads)?));
        let scale =
            (stored != BF16).then(|| tensors.given(DType::F32, &[kv_heads], || vec![0.7, 1.1, 0.9])).transpose()?;
        let cache = Cache {
            scales: CacheScales { k: scale, v: scale },
            pages: page_size
                .map(|_| tensors.integers(&[sequences, entries], (0..sequences * entries).rev()))
                .transpose()?,
            query_offsets: is_packed.then(|| tensors.integers(&[sequences + 1], offsets(&counts))).transpose()?,
            new_k: new,
            new_v: new.filter(|_| dim != 576),
            batch_invariant,
            ..Cache::new(tensors.integers(&[sequences], lengths(sequences, capacity - queries))?)
        };
        let problem = CachedProblem::new(&Call { causal: Causal::BottomRight, ..Call::new(q, k, v) }, &cache)?;
        let out = tensors.result(problem.attention.output_layout())?;
        Ok(vec![plan::cached(&Cached::new(problem, &out, None)?, chip, flags)?])
    })
}

/// A speculative draft of so many queries, with a tree mask.
fn draft(queries: usize) -> Problem {
    problem(format!("cache with a draft of {queries}"), move |tensors, chip, flags| {
        let (q, k) = (tensors.random(BF16, &[6, queries, 32, 128])?, tensors.random(BF16, &[6, 2001, 8, 128])?);
        let tree_mask = Some(tensors.given(DType::Bool, &[6, 1, queries, queries], || vec![1.0, 0.0, 1.0])?);
        let cache = Cache { tree_mask, ..Cache::new(tensors.integers(&[6], lengths(6, 2001))?) };
        let problem = CachedProblem::new(&Call::new(q, k, tensors.random(BF16, k.shape())?), &cache)?;
        let out = tensors.result(problem.attention.output_layout())?;
        Ok(vec![plan::cached(&Cached::new(problem, &out, None)?, chip, flags)?])
    })
}

/// It names every slot, since results are spoiled between runs.
fn write_cache(dim: usize) -> Problem {
    problem(format!("write_cache, dim {dim}"), move |tensors, chip, _| {
        let (layout, count) = (View::contiguous("a cache", 0, BF16, &[200, 16, 8, dim])?, 200 * 16);
        let (k_cache, v_cache) = (tensors.result(layout)?, tensors.result(layout)?);
        let (new_k, new_v) = (tensors.random(BF16, &[count, 8, dim])?, tensors.random(BF16, &[count, 8, dim])?);
        let slots = tensors.integers(&[count], (0..count).map(|token| token * 37 % count))?;
        Ok(vec![plan::write_cache(&CacheWrite::new(&k_cache, &v_cache, &new_k, Some(&new_v), &slots)?, chip)?])
    })
}

fn gemm(sizes @ [rows, depth, columns]: [usize; 3]) -> Problem {
    problem(format!("GEMM {sizes:?}"), move |tensors, chip, flags| {
        let (a, b) = (tensors.random(BF16, &[rows, depth])?, tensors.random(BF16, &[columns, depth])?);
        let problem = matmul::Problem::matmul(&a, &b.rearranged([Some(1), Some(0)]))?;
        Ok(vec![plan::matmul(&Gemm::new(&problem, &tensors.result(problem.output_layout()?)?)?, chip, flags)?])
    })
}

fn weight_gradient(sizes @ [rows, depth, columns]: [usize; 3]) -> Problem {
    problem(format!("weight's gradient {sizes:?}"), move |tensors, chip, flags| {
        let (a, b) = (tensors.random(BF16, &[depth, rows])?, tensors.random(BF16, &[depth, columns])?);
        let problem = matmul::Problem::matmul(&a.transposed(), &b)?;
        Ok(vec![plan::matmul(&Gemm::new(&problem, &tensors.result(problem.output_layout()?)?)?, chip, flags)?])
    })
}

/// With a bias, an activation and these matrices in the epilogue.
fn layer(
    sizes @ [rows, depth, columns]: [usize; 3],
    captured: &'static [(Captured, DType)],
    has_second: bool,
) -> Problem {
    problem(format!("GEMM layer {sizes:?}, {captured:?}, second {has_second}"), move |tensors, chip, flags| {
        let (x, weight) = (tensors.random(BF16, &[rows, depth])?, tensors.random(BF16, &[columns, depth])?);
        let mut epilogue =
            Epilogue::new(Some(Activation::Silu)).with(Captured::Bias, Some(tensors.random(BF16, &[columns])?));
        for &(which, dtype) in captured {
            epilogue[which] = Some(tensors.random(dtype, &[rows, columns])?);
        }
        let problem = matmul::Problem::fused(&x, &weight, None, &epilogue)?;
        let out = tensors.result(problem.output_layout()?)?;
        let second = has_second.then(|| tensors.result(problem.second().output_layout()?)).transpose()?;
        Ok(vec![plan::matmul(&Gemm::with_second(&problem, &out, second.as_ref())?, chip, flags)?])
    })
}

fn gated(sizes @ [rows, depth, columns]: [usize; 3], keeps: bool) -> Problem {
    problem(format!("GEMM gated {sizes:?}, keeps {keeps}"), move |tensors, chip, flags| {
        let (x, gate_weight) = (tensors.random(BF16, &[rows, depth])?, tensors.random(BF16, &[columns, depth])?);
        let problem = GatedProblem::new(&x, &gate_weight, &tensors.random(BF16, &[columns, depth])?, Activation::Silu)?;
        let layout = problem.gate.output_layout()?;
        let gate = if keeps { tensors.result(layout)? } else { tensors.random(BF16, layout.shape())? };
        let (out, up) = (tensors.result(layout)?, keeps.then(|| tensors.result(layout)).transpose()?);
        Ok(vec![plan::gated(&problem.with_results(&out, &gate, up.as_ref())?, chip, flags)?])
    })
}

/// All steps as one plan, since later ones work in place.
fn loss(sizes @ [rows, depth, classes]: [usize; 3], softcap: Option<f64>, trains: bool) -> Problem {
    problem(format!("GEMM loss {sizes:?}, softcap {softcap:?}, trains {trains}"), move |tensors, chip, flags| {
        let (x, weight) = (tensors.random(BF16, &[rows, depth])?, tensors.random(BF16, &[classes, depth])?);
        let target = tensors.given(DType::I64, &[rows], || vec![3.0, (classes - 1) as f64, -100.0, 700.0, 0.0])?;
        let problem =
            cross_entropy::Problem::new(&x, &weight, None, &target, Options { softcap, ..Options::default() })?;
        let ([dx, dweight, _], workspace) = (problem.sum_layouts()?, tensors.result(problem.workspace_layout()?)?);
        tensors.results.clear();
        let loss = tensors.result(problem.loss_layout()?)?;
        let sums = if trains { [Some(tensors.result(dx)?), Some(tensors.result(dweight)?), None] } else { [None; 3] };
        let steps = problem.steps(&Outputs { loss, sums, workspace }, None)?;
        let plans: Result<Vec<_>> = steps.iter().map(|step| plan::cross_entropy(step, chip, flags)).collect();
        Ok(plans?.into_iter().reduce(Plan::then).into_iter().collect())
    })
}

fn softmax(shape: [usize; 2]) -> Problem {
    problem(format!("softmax {shape:?}"), move |tensors, chip, _| {
        let (x, options) = (tensors.random(BF16, &shape)?, Softmax { dim: 1, log: false, algorithm: None });
        Ok(vec![plan::rowwise(&Pass::softmax(options, &x, &tensors.result(x)?)?, chip)?])
    })
}

/// Rows of whole heads are rotated. `backward` says whether the parameters' gradients are wanted.
fn normalize(shape @ [rows, columns]: [usize; 2], kind: Option<norm::Kind>, backward: Option<bool>) -> Problem {
    problem(format!("norm {shape:?}, {kind:?}, {backward:?}"), move |tensors, chip, _| {
        let (x, other) = (tensors.random(BF16, &shape)?, tensors.random(BF16, &shape)?);
        let (weight, table) = (tensors.random(BF16, &[columns])?, tensors.random(DType::F32, &[rows, 64])?);
        let pairing = norm::Pairing { head_dim: 128, interleaved: false, per_column: false, transposed: false };
        let rotation = norm::Rotation { cos: table, sin: table, positions: None, pairing };
        let (rotation, weight) = ((columns % 128 == 0).then_some(rotation), kind.and(Some(weight)));
        let call = norm::Call { weight, bias: weight, rotation, ..norm::Call::new(x, kind, 1e-5) };
        let (out, residual) = (tensors.result(x)?, kind.and(Some(other)));
        let mut result = |like: Option<View>| like.map(|like| tensors.result(like)).transpose();
        let pass = match backward.map(|wanted| weight.filter(|_| wanted)) {
            None => norm::Pass::forward(&norm::Call { residual, ..call }, &out, result(residual)?.as_ref())?,
            Some(like) => {
                let backward =
                    norm::Backward { grad: other, grad_sum: Some(x), dweight: result(like)?, dbias: result(like)? };
                norm::Pass::backward(&call, &backward, &out)?
            }
        };
        Ok(vec![plan::norm(&pass, chip)?])
    })
}

fn merge(is_backward: bool) -> Problem {
    problem(format!("merge, backward {is_backward}"), move |tensors, chip, _| {
        let mut part = || {
            Ok(Part { out: tensors.random(BF16, &[2, 301, 5, 72])?, lse: tensors.random(DType::F32, &[2, 5, 301])? })
        };
        let [first, second, merged, grad] = [(); 4].map(|()| -> Result<Part> { part() });
        let (first, second) = (first?, second?);
        let problem = MergeProblem::new(&[first.out, second.out], &[first.lse, second.lse], Layout::Bshd)?;
        let mut result =
            || -> Result<Part> { Ok(Part { out: tensors.result(first.out)?, lse: tensors.result(first.lse)? }) };
        Ok(vec![match is_backward {
            true => plan::merge_backward(&MergeBackward::new(problem, merged?, grad?, &[result()?, result()?])?, chip)?,
            false => plan::merge(&Merge::new(problem, result()?)?, chip)?,
        }])
    })
}

fn prepare_mask() -> Problem {
    problem("prepare_mask".into(), |tensors, chip, _| {
        let mask = tensors.given(DType::Bool, &[1001, 2003], || vec![1.0, 0.0, 1.0])?;
        Ok(vec![plan::prepare_mask(&mask, &tensors.result(mask_blocks::prepared_for(&mask)?)?, chip)?])
    })
}

pub fn all() -> Vec<Problem> {
    use Form::*;
    let mut all = vec![prepare_mask(), merge(false), merge(true), attend([1, 130, 140_001, 1, 1], 64, Dropout, None)];
    let attention = [
        [3, 70, 40, 5, 5],
        [1, 250, 250, 32, 2],
        [3, 1, 3001, 8, 2],
        [3, 700, 60, 12, 12],
        [3, 601, 650, 10, 5],
        [1, 1500, 1501, 24, 24],
    ];
    for (sizes, dim) in attention.into_iter().flat_map(|sizes| [320, 256, 96, 64, 128].map(|dim| (sizes, dim))) {
        for form in [Table, SparsePerHead, Sparse, Biased, Capped, Dropout, Masked, Packed, Padded, Causal, Plain] {
            all.extend([None, Some(true), Some(false)].map(|deterministic| attend(sizes, dim, form, deterministic)));
        }
    }
    all.extend([None, Some(true), Some(false)].map(|it| attend([2, 2101, 2104, 16, 8], 128, FloatMask, it)));
    for (dim, form) in [96, 64, 128].into_iter().flat_map(|dim| [Padded, Causal, Plain].map(|form| (dim, form))) {
        let length = if dim == 64 { 5001 } else { 9001 };
        all.push(attend([2, length, length + 2, 12, 6], dim, form, Some(true)));
    }
    all.extend([Masked, Biased].map(|form| attend([3, 6, 3001, 16, 2], 128, form, None)));
    all.extend([46, 128].map(write_cache));
    all.extend([Plain, Causal, Padded, Packed].map(|form| attend_in(8, [3, 1500, 3001, 10, 5], 128, form, None)));
    all.extend([4, 32].map(draft));
    let caches = [
        [1, 1, 9001, 32, 8],
        [6, 1, 3001, 16, 1],
        [6, 4, 2001, 32, 8],
        [3, 100, 5000, 16, 2],
        [1, 2048, 2048, 8, 8],
        [5, 300, 1501, 8, 2],
        [3, 1501, 2100, 22, 2],
    ];
    for (sizes, dim) in caches.into_iter().flat_map(|sizes| [576, 256, 64, 128].map(|dim| (sizes, dim))) {
        for (is_packed, is_invariant) in [(false, true), (true, true), (true, false), (false, false)] {
            all.extend(
                [Some(5), Some(16), None].map(|pages| serve(sizes, (dim, BF16), pages, is_packed, is_invariant)),
            );
        }
        for (pages, is_packed) in [(Some(5), true), (None, false)] {
            all.push(serve(sizes, (dim, DType::F8E4M3), pages, is_packed, false));
        }
    }
    for (sizes, softcap) in [([301, 72, 1001], None), ([130, 40, 20_001], Some(30.0)), ([400, 136, 100_003], None)] {
        all.extend([loss(sizes, softcap, true), loss(sizes, softcap, false)]);
    }
    for sizes in [[300, 0, 1000], [24, 4104, 520], [1000, 136, 1001], [1000, 520, 1000], [4100, 1032, 4104]] {
        use Captured::{Gate, Residual, Up};
        all.extend([
            layer(sizes, &[], true),
            layer(sizes, &[(Residual, DType::F32)], false),
            layer(sizes, &[(Residual, BF16)], false),
            layer(sizes, &[(Gate, BF16), (Up, BF16)], true),
        ]);
    }
    for sizes in [[6, 1032, 8200], [1000, 136, 1001], [1000, 520, 1000], [4100, 1032, 4104]] {
        all.extend([gated(sizes, false), gated(sizes, true)]);
    }
    let sides = [1, 40, 200, 1000, 2200, 4100];
    let shapes = [72, 1001, 4104]
        .into_iter()
        .flat_map(|depth| sides.map(|rows| sides.map(|columns| [rows, depth, columns + 8])));
    all.extend(shapes.flatten().chain([[120, 16392, 248], [3, 8192, 2040], [890, 12_288, 1016]]).map(gemm));
    all.push(weight_gradient([3072, 8190, 768]));
    all.extend([[3001, 100], [3001, 1001], [601, 9001], [201, 100_001], [2, 3_000_001], [3, 400_001]].map(softmax));
    for shape in [[30_001, 128], [9001, 200], [3001, 1002], [3001, 1536], [2001, 2056], [1001, 7176], [601, 20_008]] {
        for kind in norm::Kind::ALL {
            all.extend([None, Some(false), Some(true)].map(|backward| normalize(shape, Some(kind), backward)));
        }
    }
    all.push(normalize([30_001, 128], None, None));
    all.extend(super::experts::all());
    all.extend(super::quantized::all());
    all
}

/// Work for another stream, which takes some SMs or all, for varying times.
pub fn disturbances() -> [Problem; 3] {
    [gemm([2048, 1024, 2048]), softmax([20, 100_000]), gemm([384, 4096, 512])]
}
