//! Attention as one node of candle's graph.

use std::sync::{Arc, OnceLock};

use candle_core::{CpuStorage, CustomOp3, Error, Layout, Result, Shape, Tensor, bail};
use undivided::Gradients;
use undivided::raw::{self, BackwardInputs, Call, Outputs, Saved, View};

use crate::memory::{Host, Output, ensure_on_cpu, view_of_floats, view_of_locked, view_of_slice};
use crate::sequences::{Offsets, Packing};

/// A call's options.
#[derive(Clone)]
pub struct Attention {
    pub scale: f32,
    pub window_left: Option<usize>,
    pub window_right: Option<usize>,
    /// 0 is off.
    pub softcap: f32,
    pub alibi: Option<Tensor>,
    pub packing: Option<Packing>,
    pub mask: Option<Mask>,
}

#[derive(Clone)]
pub struct Mask {
    /// A row for each query.
    pub seen: Arc<[bool]>,
    pub queries: usize,
    pub keys: usize,
}

struct Node {
    attention: Attention,
    /// Each row's maximum and log-sum. candle hands the backward pass only the inputs and the output.
    statistics: OnceLock<Output>,
}

impl Attention {
    pub fn new(scale: f32, window_left: Option<usize>, window_right: Option<usize>, softcap: f32) -> Self {
        Self { scale, window_left, window_right, softcap, alibi: None, packing: None, mask: None }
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

    /// The call's other views are of what `self` holds.
    fn call(&self, q: View, k: View, v: View) -> Result<Call> {
        let mut call = Call::new(q, k, v);
        call.scale = Some(self.scale.into());
        call.window =
            [self.window_left, self.window_right].map(|side| side.and_then(|keys| keys.try_into().ok()).unwrap_or(-1));
        call.softcap = (self.softcap != 0.0).then_some(self.softcap.into());
        if let Some((storage, layout)) = self.alibi.as_ref().map(Tensor::storage_and_layout) {
            call.alibi = Some(view_of_locked("alibi_slopes", &storage, layout)?);
        }
        if let Some(Packing { queries, keys }) = &self.packing {
            let view = |offsets: &Offsets| view_of_slice("seqlens", offsets.as_slice(), &[offsets.as_slice().len()]);
            call.offsets = Some(raw::Offsets { queries: view(queries)?, keys: view(keys)? });
        }
        call.mask = self
            .mask
            .as_ref()
            .map(|mask| view_of_slice("the mask", &mask.seen, &[mask.queries, mask.keys]))
            .transpose()?;
        Ok(call)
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
        let call = self.attention.call(q, k, view_of_floats("v", v, v_layout)?)?;
        let wanted = Outputs { out: (), lse: None, statistics: Some(()) };
        // SAFETY: the inputs are borrowed and within their storage, and the options are ours.
        let Outputs { out, statistics, .. } =
            unsafe { raw::attention(&mut Host, &call, wanted) }.map_err(Error::wrap)?;
        self.statistics.get_or_init(|| statistics.expect("they were wanted"));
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
        let Some(statistics) = self.statistics.get() else { bail!("the backward pass came before the forward pass") };
        let (call, saved) = (self.attention.call(q?, k?, v?)?, Saved::Statistics(statistics.view()));
        let inputs = BackwardInputs { grad: grad?, grad_lse: None, out: out?, saved, deterministic: true };
        // SAFETY: the inputs are locked and within their storage, and the options and the statistics are ours.
        let Gradients { dq, dk, dv, .. } =
            unsafe { raw::attention_backward(&mut Host, &call, &inputs, Gradients::new((), (), ())) }
                .map_err(Error::wrap)?;
        // SAFETY: a pass writes all of its outputs.
        Ok(unsafe { (Some(dq.into_tensor()), Some(dk.into_tensor()), Some(dv.into_tensor())) })
    }
}
