//! SIMD kernels for the CPU.
//!
//! This crate is internal. Its interface may change in any release; use the crate `undivided`.

mod attention;
mod cross_entropy;
mod experts;
mod limit;
mod matmul;
mod memory;
mod norm;
mod pack;
mod path;
mod quantized;
mod rowwise;
mod simd;
mod source;
mod threads;
mod tile;
mod tuning;

use std::sync::OnceLock;
use std::time::Duration;

use undivided_core::attention::{Backward, CacheWrite, Cached, Forward, Merge, MergeBackward};
use undivided_core::cross_entropy::Step;
use undivided_core::{DType, Result, View};

use memory::Memory;
pub use path::Path;
use path::dispatch;
use threads::Team;
pub use threads::{ExternalPool, ParallelFor, Workers, threads};

static SHOULD_STOP: OnceLock<fn() -> bool> = OnceLock::new();

/// Gives every later [`Runner::new`] this `should_stop`. Only the first call in a process counts.
pub fn stop_when(should_stop: fn() -> bool) {
    SHOULD_STOP.get_or_init(|| should_stop);
}

/// How a call runs. Only `path` and `bf16_dot` can change a result's bits.
#[derive(Clone, Copy)]
pub struct Runner<'a> {
    pub path: Path,
    /// Multiply bf16 inputs with `vdpbf16ps` or AMX, if the path has them.
    pub bf16_dot: bool,
    /// The most threads to use, the calling one included. `None` is `UNDIVIDED_THREADS`, or else the pool's size.
    pub threads: Option<usize>,
    /// `None` is our own, with a thread for each core.
    pub pool: Option<ExternalPool>,
    /// Asked on the calling thread before each task, and between the steps of a long one. If it says yes, the call
    /// ends with an `Interrupted` error.
    pub should_stop: Option<&'a dyn Fn() -> bool>,
}

impl<'a> Runner<'a> {
    pub fn new(path: Path) -> Self {
        Self { path, bf16_dot: true, threads: None, pool: None, should_stop: SHOULD_STOP.get().map(|ask| ask as _) }
    }

    /// The instruction set that multiplies bf16 as pairs on an x86 path, if it is wanted and present.
    #[cfg(target_arch = "x86_64")]
    fn pairs(&self) -> Option<simd::Avx512<true>> {
        let found = if self.path == Path::Amx { simd::Avx512::with_amx() } else { simd::Avx512::detect() };
        found.filter(|_| self.bf16_dot)
    }

    fn team(&self) -> Result<Team<'a>> {
        Team::new(self.threads, self.pool, self.should_stop)
    }

    /// Measures the peak FLOP/s for this type, for about `duration`.
    pub fn measure_limit(&self, dtype: DType, duration: Duration) -> Result<f64> {
        let team = self.team()?;
        dispatch!(self, dtype, |simd| limit::peak_flops(simd, &team, duration))
    }

    /// Runs attention's forward pass.
    ///
    /// # Safety
    /// Every view and address of `pass` is host memory that stays valid during the call. Nobody writes the inputs or
    /// touches the outputs meanwhile, and no element of an output overlaps any other element.
    pub unsafe fn forward(&self, pass: &Forward) -> Result<()> {
        // SAFETY: this function's own contract.
        let memory = unsafe { Memory::vouched_for() };
        let keys = pass.problem.sizes.keys as i32;
        if let Some(decode) = attention::as_decode(memory, pass, &keys)? {
            // SAFETY: it has the views of `pass` and one of `keys`, and appends nothing.
            return unsafe { self.cached(&decode) };
        }
        let team = self.team()?;
        dispatch!(self, pass.problem.dtype, |simd| attention::forward(simd, memory, &team, pass))
    }

    /// Appends to a cache, and runs attention over it.
    ///
    /// # Safety
    /// As for [`Self::forward`]. If there is anything to append, the caches are outputs too.
    pub unsafe fn cached(&self, pass: &Cached) -> Result<()> {
        // SAFETY: this function's own contract.
        let (memory, team) = (unsafe { Memory::vouched_for() }, self.team()?);
        dispatch!(self, pass.problem.attention.dtype, |simd| attention::cached(simd, memory, &team, pass))
    }

    /// Writes tokens into a cache by their slots.
    ///
    /// # Safety
    /// As for [`Self::forward`], with the caches as the outputs.
    pub unsafe fn write_cache(&self, pass: &CacheWrite) -> Result<()> {
        // SAFETY: this function's own contract.
        let memory = unsafe { Memory::vouched_for() };
        dispatch!(self, pass.k_cache.dtype, |simd| attention::write_cache(simd, memory, pass))
    }

    /// # Safety
    /// As for [`Self::forward`].
    pub unsafe fn merge(&self, pass: &Merge) -> Result<()> {
        // SAFETY: this function's own contract.
        let (memory, team) = (unsafe { Memory::vouched_for() }, self.team()?);
        dispatch!(self, pass.merged.out.dtype, |simd| attention::merge(simd, memory, &team, pass))
    }

    /// # Safety
    /// As for [`Self::forward`].
    pub unsafe fn merge_backward(&self, pass: &MergeBackward) -> Result<()> {
        // SAFETY: this function's own contract.
        let (memory, team) = (unsafe { Memory::vouched_for() }, self.team()?);
        dispatch!(self, pass.merged.out.dtype, |simd| attention::merge_backward(simd, memory, &team, pass))
    }

    /// Runs attention's backward pass. The result has the same bits for any number of threads.
    ///
    /// # Safety
    /// As for [`Self::forward`].
    pub unsafe fn backward(&self, pass: &Backward) -> Result<()> {
        // SAFETY: this function's own contract.
        let (memory, team) = (unsafe { Memory::vouched_for() }, self.team()?);
        dispatch!(self, pass.problem.dtype, |simd| attention::backward(simd, memory, &team, pass))
    }

    /// Fills `prepared`, laid out by [`prepared_for`](undivided_core::attention::mask_blocks::prepared_for), for
    /// `mask`.
    ///
    /// # Safety
    /// As for [`Self::forward`], with `mask` as the input and `prepared` as the output.
    pub unsafe fn prepare_mask(&self, mask: &View, prepared: &View) -> Result<()> {
        // SAFETY: this function's own contract.
        let memory = unsafe { Memory::vouched_for() };
        attention::prepare_mask(memory, &self.team()?, mask, prepared)
    }

    /// Runs `matmul` or `linear`.
    ///
    /// # Safety
    /// As for [`Self::forward`].
    pub unsafe fn matmul(&self, gemm: &undivided_core::matmul::Gemm) -> Result<()> {
        // SAFETY: this function's own contract.
        let (memory, team) = (unsafe { Memory::vouched_for() }, self.team()?);
        let dtype = if gemm.has_scales() { DType::F32 } else { gemm.dtype };
        dispatch!(self, dtype, |simd| matmul::run(simd, memory, &team, gemm))
    }

    /// Quantizes or dequantizes.
    ///
    /// # Safety
    /// As for [`Self::forward`].
    pub unsafe fn quantized(&self, pass: &undivided_core::quantized::Pass) -> Result<()> {
        // SAFETY: this function's own contract.
        let (memory, team) = (unsafe { Memory::vouched_for() }, self.team()?);
        dispatch!(self, |simd| quantized::run(simd, memory, &team, pass))
    }

    /// Runs `gated_linear`.
    ///
    /// # Safety
    /// As for [`Self::forward`].
    pub unsafe fn gated(&self, pass: &undivided_core::matmul::GatedGemm) -> Result<()> {
        // SAFETY: this function's own contract.
        unsafe { self.matmul(&pass.gate).and_then(|()| self.matmul(&pass.up)) }
    }

    /// Runs a step of `linear_cross_entropy`.
    ///
    /// # Safety
    /// As for [`Self::forward`].
    pub unsafe fn cross_entropy(&self, step: &Step) -> Result<()> {
        // SAFETY: this function's own contract.
        let (memory, team) = (unsafe { Memory::vouched_for() }, self.team()?);
        match step {
            // SAFETY: likewise.
            Step::Gemm(gemm) => unsafe { self.matmul(gemm) }?,
            Step::Rows(pass) => {
                // SAFETY: likewise.
                unsafe { self.matmul(&pass.gemm) }?;
                dispatch!(self, |simd| cross_entropy::rows(simd, memory, &team, pass))?;
            }
            Step::Reduce(pass) => cross_entropy::reduce(memory, pass),
        }
        Ok(())
    }

    /// Runs a step of `experts`.
    ///
    /// # Safety
    /// As for [`Self::forward`].
    pub unsafe fn experts(&self, step: &undivided_core::experts::Step) -> Result<()> {
        use undivided_core::experts::Step;
        // SAFETY: this function's own contract.
        let (memory, team) = (unsafe { Memory::vouched_for() }, self.team()?);
        match step {
            // SAFETY: likewise.
            Step::FewTokens(pass) => pass.steps.iter().try_for_each(|step| unsafe { self.experts(step) }),
            Step::Sort(pass) => experts::sort(memory, pass),
            // SAFETY: likewise.
            Step::Gemm(gemm) => unsafe { self.matmul(gemm) },
            // SAFETY: likewise.
            Step::Gated(pass) => unsafe { self.gated(pass) },
            Step::Quantize(pass) => dispatch!(self, |simd| quantized::run(simd, memory, &team, pass)),
            Step::Gate(pass) => dispatch!(self, |simd| experts::gate(simd, memory, &team, pass)),
            Step::Combine(pass) => dispatch!(self, |simd| experts::combine(simd, memory, &team, pass)),
        }
    }

    /// Runs a softmax, an add, or one of their gradients.
    ///
    /// # Safety
    /// As for [`Self::forward`].
    pub unsafe fn rowwise(&self, pass: &undivided_core::rowwise::Pass) -> Result<()> {
        // SAFETY: this function's own contract.
        let (memory, team) = (unsafe { Memory::vouched_for() }, self.team()?);
        dispatch!(self, |simd| rowwise::run(simd, memory, &team, pass))
    }

    /// Runs a norm or RoPE, or a norm's backward pass.
    ///
    /// # Safety
    /// As for [`Self::forward`].
    pub unsafe fn norm(&self, pass: &undivided_core::norm::Pass) -> Result<()> {
        // SAFETY: this function's own contract.
        let (memory, team) = (unsafe { Memory::vouched_for() }, self.team()?);
        dispatch!(self, |simd| norm::run(simd, memory, &team, pass))
    }
}
