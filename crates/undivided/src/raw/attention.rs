//! Attention, attention over a KV cache, and merging.

use undivided_core::attention::{
    Backward, BackwardViews, Cached, CachedProblem, Forward, Merge, MergeBackward, MergeProblem, Problem, mask_blocks,
};
pub use undivided_core::attention::{
    BlockLists, BlockMask, Cache, CacheScales, CacheWrite, Call, Causal, Functions, KeyRange, Offsets, Part,
    QueryPositions, Rotary, Saved, Seed,
};
use undivided_cuda::runtime;
pub use undivided_expr::captures::Number;

use super::{Caller, Outcome, View, launch, place_optional};
use crate::{Error, ErrorKind, Gradients, Layout};

/// The results of the forward pass, or their places. `None` is not wanted.
#[derive(Debug)]
pub struct Outputs<T> {
    /// With any strides.
    pub out: T,
    /// Contiguous.
    pub lse: Option<T>,
    /// Each row's maximum and log-sum, for [`Saved::Statistics`]. Contiguous.
    pub statistics: Option<T>,
}

/// What the backward pass reads besides the arguments of the forward pass.
#[derive(Clone, Copy, Debug)]
pub struct BackwardInputs {
    /// The output's gradient.
    pub grad: View,
    /// The LSE's gradient.
    pub grad_lse: Option<View>,
    /// The forward pass's output.
    pub out: View,
    /// Its LSE or its statistics.
    pub saved: Saved,
    /// The same bits on every run.
    pub deterministic: bool,
}

/// The forward pass.
pub unsafe fn attention<C: Caller>(
    caller: &mut C,
    call: &Call,
    places: Outputs<C::Place>,
) -> Outcome<C, Outputs<C::Tensor>> {
    let problem = Problem::new(call)?;
    let (out, out_view) = caller.place(places.out, &problem.output_layout())?;
    let (lse, lse_view) = place_optional(caller, places.lse, || problem.lse_layout())?;
    let (statistics, statistics_view) = place_optional(caller, places.statistics, || problem.statistics_layout())?;
    let pass = Forward::new(problem, &out_view, lse_view.as_ref(), statistics_view.as_ref())?;
    // SAFETY: the module's contract.
    unsafe { launch(caller, |cpu| cpu.forward(&pass), |gpu, scratch| runtime::forward(&pass, gpu, scratch)) }?;
    Ok(Outputs { out, lse, statistics })
}

/// The backward pass.
pub unsafe fn attention_backward<C: Caller>(
    caller: &mut C,
    call: &Call,
    &BackwardInputs { grad, grad_lse, out, saved, deterministic }: &BackwardInputs,
    places: Gradients<C::Place>,
) -> Outcome<C, Gradients<C::Tensor>> {
    let problem = Problem::new(call)?;
    let like = |name: &str, input: Option<View>| match input {
        Some(input) => View::contiguous(name, 0, input.dtype, input.shape()),
        None => Err(Error::new(ErrorKind::Value, format!("expected {name} in a call that wants d{name}, got none"))),
    };
    let [dq, dk, dv] = problem.gradient_layouts();
    let (dq, dk, dv) = (caller.place(places.dq, &dq)?, caller.place(places.dk, &dk)?, caller.place(places.dv, &dv)?);
    let dbias = place_optional(caller, places.dbias, || like("bias", call.bias))?;
    let dsinks = place_optional(caller, places.dsinks, || like("sinks", call.sinks))?;
    let views =
        BackwardViews { grad, out, saved, grad_lse, dq: dq.1, dk: dk.1, dv: dv.1, dbias: dbias.1, dsinks: dsinks.1 };
    let mut pass = Backward::new(problem, &views, deterministic)?;
    let (mut learned, mut dcaptured) = (call.functions.iter().flat_map(Functions::learned), (Vec::new(), Vec::new()));
    for place in places.dcaptured {
        let layout = problem.captured_gradient_layout(learned.next().unwrap_or(usize::MAX))?;
        dcaptured.extend([caller.place(place, &layout)?]);
    }
    pass.add_captured_gradients(&dcaptured.1)?;
    // SAFETY: the module's contract.
    unsafe { launch(caller, |cpu| cpu.backward(&pass), |gpu, scratch| runtime::backward(&pass, gpu, scratch)) }?;
    Ok(Gradients { dq: dq.0, dk: dk.0, dv: dv.0, dbias: dbias.0, dsinks: dsinks.0, dcaptured: dcaptured.0 })
}

/// A mask's bits and the table of its blocks, for [`Call::prepared_mask`].
pub unsafe fn prepare_mask<C: Caller>(caller: &mut C, mask: &View, prepared: C::Place) -> Outcome<C> {
    let (prepared, view) = caller.place(prepared, &mask_blocks::prepared_for(mask)?)?;
    // SAFETY: the module's contract.
    unsafe {
        launch(
            caller,
            |cpu| cpu.prepare_mask(mask, &view),
            |gpu, scratch| runtime::prepare_mask(mask, &view, gpu, scratch),
        )
    }?;
    Ok(prepared)
}

/// The output and the LSE over a KV cache, which is `call`'s k and v. With new keys, the cache is a result too.
pub unsafe fn attention_cached<C: Caller>(
    caller: &mut C,
    call: &Call,
    cache: &Cache,
    out: C::Place,
    lse: Option<C::Place>,
) -> Outcome<C, (C::Tensor, Option<C::Tensor>)> {
    let problem = CachedProblem::new(call, cache)?;
    let (out, out_view) = caller.place(out, &problem.attention.output_layout())?;
    let (lse, lse_view) = place_optional(caller, lse, || problem.attention.lse_layout())?;
    let pass = Cached::new(problem, &out_view, lse_view.as_ref())?;
    // SAFETY: the module's contract.
    unsafe { launch(caller, |cpu| cpu.cached(&pass), |gpu, scratch| runtime::cached(&pass, gpu, scratch)) }?;
    Ok((out, lse))
}

/// Writes tokens into a cache by their slots. The caches are its results.
pub unsafe fn write_cache<C: Caller>(caller: &mut C, pass: &CacheWrite) -> Outcome<C, ()> {
    // SAFETY: the module's contract.
    unsafe { launch(caller, |cpu| cpu.write_cache(pass), |gpu, scratch| runtime::write_cache(pass, gpu, scratch)) }
}

/// The results of attention over disjoint sets of keys.
#[derive(Clone, Copy, Debug)]
pub struct Parts<'a> {
    /// Each set's output.
    pub outs: &'a [View],
    /// Each set's LSE.
    pub lses: &'a [View],
    /// Of the outputs.
    pub layout: Layout,
}

/// An output and its LSE.
type Pair<C> = (<C as Caller>::Tensor, <C as Caller>::Tensor);

fn place_part<C: Caller>(caller: &mut C, out: C::Place, lse: C::Place, layouts: &Part) -> Outcome<C, (Pair<C>, Part)> {
    let (out, lse) = (caller.place(out, &layouts.out)?, caller.place(lse, &layouts.lse)?);
    Ok(((out.0, lse.0), Part { out: out.1, lse: lse.1 }))
}

/// The output and the LSE over the union of the parts' keys.
pub unsafe fn merge<C: Caller>(caller: &mut C, parts: Parts, out: C::Place, lse: C::Place) -> Outcome<C, Pair<C>> {
    let problem = MergeProblem::new(parts.outs, parts.lses, parts.layout)?;
    let (tensors, merged) = place_part(caller, out, lse, &problem.layouts)?;
    let pass = Merge::new(problem, merged)?;
    // SAFETY: the module's contract.
    unsafe { launch(caller, |cpu| cpu.merge(&pass), |gpu, scratch| runtime::merge(&pass, gpu, scratch)) }?;
    Ok(tensors)
}

/// The gradients of each part's output and LSE, in default places, from [`merge`]'s results and their gradients.
pub unsafe fn merge_backward<C: Caller<Place: Default>>(
    caller: &mut C,
    parts: Parts,
    merged: Part,
    grad: Part,
) -> Outcome<C, Vec<Pair<C>>> {
    let problem = MergeProblem::new(parts.outs, parts.lses, parts.layout)?;
    let place = |_| place_part(caller, Default::default(), Default::default(), &problem.layouts);
    let (tensors, gradients): (_, Vec<_>) = parts.outs.iter().map(place).collect::<Outcome<C, _>>()?;
    let pass = MergeBackward::new(problem, merged, grad, &gradients)?;
    // SAFETY: the module's contract.
    unsafe {
        launch(caller, |cpu| cpu.merge_backward(&pass), |gpu, scratch| runtime::merge_backward(&pass, gpu, scratch))
    }?;
    Ok(tensors)
}
