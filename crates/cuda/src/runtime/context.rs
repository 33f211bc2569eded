//! What the runtime keeps for each CUDA context, and how a stream's is found.
//!
//! Most work runs in a GPU's primary context. A green context has only some of the SMs, and a default stream of its own.

use std::ptr::null_mut;
use std::sync::Mutex;

use cudarc::driver::sys::{self, CUdevResourceType};
use undivided_core::Result;
use undivided_ptx::Target;
use undivided_ptx::launch::Kernel;

use super::compile::{Cache, compile};
use super::driver::{self, Handle, Lazy, RelaxedCapture, call, lock};
use super::faults::FaultRecord;
use super::flags::FlagPool;
use super::gpu::Chips;
use super::{Gpu, Stream};
use crate::kernels::Variant;
use crate::plan::Chip;

/// Handles up to this one name a default stream of the current context: null, the legacy one, and the per-thread one.
const LAST_DEFAULT_STREAM: usize = 2;

pub struct Context {
    /// With the SMs that it has.
    chips: Chips,
    pub(super) faults: &'static FaultRecord,
    pub(super) flag_pool: Lazy<FlagPool>,
    pub(super) variants: Cache<Variant>,
    pub(super) kernels: Cache<Kernel>,
}

/// Tells a context from a dead one that had the same handle.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Identity {
    handle: usize,
    id: u64,
    multiprocessors: u32,
}

/// Those of one GPU.
pub(super) struct Contexts {
    primary_handle: Lazy<Handle<sys::CUctx_st>>,
    primary: Lazy<Context>,
    others: Mutex<Vec<(Identity, &'static Lazy<Context>)>>,
}

impl Contexts {
    pub const fn new() -> Self {
        Self { primary_handle: Lazy::new(), primary: Lazy::new(), others: Mutex::new(Vec::new()) }
    }
}

impl Context {
    /// It must be current.
    fn new(gpu: &'static Gpu, multiprocessors: u32) -> Result<Self> {
        let (_relaxed, whole) = (RelaxedCapture::new()?, gpu.whole_chip());
        let is_partition = multiprocessors < whole.multiprocessors && whole.capability == (9, 0);
        let cluster_blocks = if is_partition { largest_cluster(whole)? } else { whole.cluster_blocks };
        let faults = gpu.faults.get(|| {
            // Host memory is freed with the context that it came from.
            let _primary = Entered::new(gpu, gpu.primary_context()?)?;
            FaultRecord::new()
        })?;
        let chip = Chip { multiprocessors, cluster_blocks, fault_record: faults.device_address, ..*whole };
        let chips = Chips::new(chip);
        Ok(Self { chips, faults, flag_pool: Lazy::new(), variants: Cache::new(), kernels: Cache::new() })
    }

    pub fn chip(&self) -> &Chip {
        self.chips.current()
    }
}

/// The most blocks that the current context can run as a cluster, if each takes a whole SM.
fn largest_cluster(whole: &Chip) -> Result<u32> {
    let empty = undivided_ptx::build::<[i32; 1]>("empty", Target::Hopper, 32, |_, _| {});
    let function = compile(Kernel { shared_bytes: whole.shared_bytes, ..empty })?;
    let mut blocks = 0;
    // SAFETY: the pointers are to locals.
    unsafe {
        call!(cuOccupancyMaxPotentialClusterSize(
            &mut blocks,
            function.handle.0,
            &function.config(whole.cluster_blocks)
        ))
    }?;
    Ok((blocks as u32).clamp(1, whole.cluster_blocks))
}

fn current() -> Result<sys::CUcontext> {
    let mut context = null_mut();
    // SAFETY: the pointer is to a local.
    unsafe { call!(cuCtxGetCurrent(&mut context)) }.map(|()| context)
}

impl Gpu {
    fn primary_context(&self) -> Result<sys::CUcontext> {
        let retain = || {
            let mut context = null_mut();
            // SAFETY: the pointer is to a local. The context is never released.
            unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, self.device)) }.map(|()| Handle(context))
        };
        self.contexts.primary_handle.get(retain).map(|handle| handle.0)
    }

    /// Stays in the current context if that is one of this GPU's, and otherwise enters the primary one.
    pub(super) fn enter(&'static self) -> Result<Entered> {
        driver::ensure_not_forked()?;
        let (current, primary, mut device) = (current()?, self.primary_context()?, self.device);
        if current != primary && !current.is_null() {
            // SAFETY: the pointer is to a local.
            unsafe { call!(cuCtxGetDevice(&mut device)) }?;
        }
        Entered::new(self, if current.is_null() || device != self.device { primary } else { current })
    }
}

impl Stream {
    /// Makes the stream's context current, until the guard is dropped.
    pub(super) fn enter(self) -> Result<Entered> {
        if self.handle().addr() <= LAST_DEFAULT_STREAM {
            return self.gpu().enter();
        }
        driver::ensure_not_forked()?;
        let (stream, mut green, mut context) = (self.handle().cast(), null_mut(), null_mut());
        // SAFETY: the stream is alive, and the pointers are to locals.
        unsafe {
            call!(cuStreamGetGreenCtx(stream, &mut green))?;
            // Before CUDA 13, cuStreamGetCtx refuses a green context's stream.
            match green.is_null() {
                true => call!(cuStreamGetCtx(stream, &mut context)),
                false => call!(cuCtxFromGreenCtx(&mut context, green)),
            }?;
        }
        Entered::new(self.gpu(), context)
    }
}

/// A context is current while this lives.
pub(super) struct Entered {
    gpu: &'static Gpu,
    handle: sys::CUcontext,
    pushed: bool,
}

impl Entered {
    fn new(gpu: &'static Gpu, handle: sys::CUcontext) -> Result<Self> {
        let pushed = current()? != handle;
        if pushed {
            // SAFETY: the context is retained, or belongs to a stream that is alive.
            unsafe { call!(cuCtxPushCurrent_v2(handle)) }?;
        }
        Ok(Self { gpu, handle, pushed })
    }

    pub fn context(&self) -> Result<&'static Context> {
        let (gpu, contexts) = (self.gpu, &self.gpu.contexts);
        if self.handle == gpu.primary_context()? {
            return contexts.primary.get(|| Context::new(gpu, gpu.whole_chip().multiprocessors));
        }
        let identity = self.identity()?;
        let mut others = lock(&contexts.others);
        let known = others.iter().find(|(other, _)| *other == identity).map(|(_, context)| *context);
        let context = known.unwrap_or_else(|| {
            let context: &'static _ = Box::leak(Box::new(Lazy::new()));
            others.retain(|(other, _)| other.handle != identity.handle);
            others.push((identity, context));
            context
        });
        drop(others);
        context.get(|| Context::new(gpu, identity.multiprocessors))
    }

    fn identity(&self) -> Result<Identity> {
        let mut id = 0;
        // SAFETY: the context is alive, the pointers are to locals, and a resource of that kind holds a count of SMs.
        unsafe {
            let mut resource: sys::CUdevResource = std::mem::zeroed();
            call!(cuCtxGetId(self.handle, &mut id))?;
            call!(cuCtxGetDevResource(self.handle, &mut resource, CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM))?;
            Ok(Identity { handle: self.handle.addr(), id, multiprocessors: resource.__bindgen_anon_1.sm.smCount })
        }
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: this thread pushed a context, and the pointer is to a temporary.
            let _ = unsafe { call!(cuCtxPopCurrent_v2(&mut null_mut())) };
        }
    }
}
