//! Attention as one node of candle's graph.

use std::sync::{Arc, OnceLock};

use candle_core::{CpuStorage, CustomOp3, Error, Layout, Result, Shape, Tensor, bail};
use undivided_core::View;
use undivided_core::attention::{Backward, BackwardViews, Call, Forward, Problem, Saved};
use undivided_cpu::{Path, Runner};

use crate::memory::{Output, ensure_on_cpu, view_of_floats, view_of_locked, view_of_slice, zeros};
use crate::sequences::Offsets;

/// A call's options.
#[derive(Clone)]
pub struct Attention {
    pub scale: f32,
    pub window: [Option<usize>; 2],
    /// 0 is off.
    pub softcap: f32,
    pub alibi: Option<Tensor>,
    /// Of the queries and of the keys.
    pub offsets: Option<[Offsets; 2]>,
    /// (queries, keys), and that shape.
    pub mask: Option<(Arc<[bool]>, [usize; 2])>,
}

struct Node {
    attention: Attention,
    /// Each row's maximum and log-sum. candle hands the backward pass only the inputs and the output.
    statistics: OnceLock<Vec<f32>>,
}

impl Attention {
    pub fn new(scale: f32, window: [Option<usize>; 2], softcap: f32) -> Self {
        Self { scale, window, softcap, alibi: None, offsets: None, mask: None }
    }

    pub fn apply(mut self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let slopes = self.alibi.as_ref().map(|slopes| ("alibi_slopes", slopes));
        for (name, tensor) in [("q", q), ("k", k), ("v", v)].into_iter().chain(slopes) {
            ensure_on_cpu(name, tensor)?;
        }
        // A copy, so that the backward pass has these values even if the caller's are changed in place.
        self.alibi = self.alibi.map(|slopes| slopes.detach().copy()).transpose()?;
        q.apply_op3(k, v, Node { attention: self, statistics: OnceLock::new() })
    }

    /// The problem's other views are of what `self` holds.
    fn problem(&self, [q, k, v]: [View; 3]) -> Result<Problem> {
        let mut call = Call::new(q, k, v);
        call.scale = Some(self.scale.into());
        call.window = self.window.map(|side| side.and_then(|keys| keys.try_into().ok()).unwrap_or(-1));
        call.softcap = (self.softcap != 0.0).then_some(self.softcap.into());
        if let Some((storage, layout)) = self.alibi.as_ref().map(Tensor::storage_and_layout) {
            call.alibi = Some(view_of_locked("alibi_slopes", &storage, layout)?);
        }
        if let Some(both) = &self.offsets {
            let view = |offsets: &Offsets| view_of_slice("seqlens", offsets.as_slice(), &[offsets.as_slice().len()]);
            call.offsets = Some([view(&both[0])?, view(&both[1])?]);
        }
        call.mask = self.mask.as_ref().map(|(seen, shape)| view_of_slice("the mask", seen, shape)).transpose()?;
        Problem::new(&call).map_err(Error::wrap)
    }
}

impl CustomOp3 for Node {
    fn name(&self) -> &'static str {
        "undivided-attention"
    }

    fn cpu_fwd(
        &self,
        q: &CpuStorage,
        q_layout: &Layout,
        k: &CpuStorage,
        k_layout: &Layout,
        v: &CpuStorage,
        v_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let (q, k) = (view_of_floats("q", q, q_layout)?, view_of_floats("k", k, k_layout)?);
        let problem = self.attention.problem([q, k, view_of_floats("v", v, v_layout)?])?;
        let (out, rows) = (Output::like(&problem.output_layout())?, problem.statistics_layout().map_err(Error::wrap)?);
        let mut statistics = zeros::<f32>(rows.elements())?;
        let rows = rows.at(statistics.as_mut_ptr().expose_provenance() as u64);
        let pass = Forward::new(problem, &out.view, None, Some(&rows)).map_err(Error::wrap)?;
        // SAFETY: the inputs are borrowed and within their storage, the options are ours, and the outputs are new.
        unsafe { Runner::new(Path::best()).forward(&pass) }.map_err(Error::wrap)?;
        self.statistics.get_or_init(|| statistics);
        // SAFETY: a pass writes all of its outputs.
        Ok(unsafe { out.into_parts() })
    }

    fn bwd(
        &self,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        out: &Tensor,
        grad: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let named = [("q", q), ("k", k), ("v", v), ("out", out), ("the gradient", grad)];
        let locked = named.map(|(name, tensor)| (name, tensor.storage_and_layout()));
        let [q, k, v, out, grad] = locked.each_ref().map(|(name, (held, layout))| view_of_locked(name, held, layout));
        let problem = self.attention.problem([q?, k?, v?])?;
        let Some(statistics) = self.statistics.get() else { bail!("the backward pass came before the forward pass") };
        let rows = view_of_slice("statistics", statistics, problem.statistics_layout().map_err(Error::wrap)?.shape())?;
        let [dq, dk, dv] = problem.gradient_layouts().each_ref().map(Output::like);
        let (dq, dk, dv) = (dq?, dk?, dv?);
        let views = BackwardViews {
            grad: grad?,
            out: out?,
            saved: Saved::Statistics(rows),
            grad_lse: None,
            dq: dq.view,
            dk: dk.view,
            dv: dv.view,
            dbias: None,
            dsinks: None,
        };
        let pass = Backward::new(problem, &views, true).map_err(Error::wrap)?;
        // SAFETY: the inputs are locked and within their storage, the options are ours, and the gradients are new.
        unsafe { Runner::new(Path::best()).backward(&pass) }.map_err(Error::wrap)?;
        // SAFETY: a pass writes all of its outputs.
        Ok(unsafe { (Some(dq.into_tensor()), Some(dk.into_tensor()), Some(dv.into_tensor())) })
    }
}
