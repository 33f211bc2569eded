//! Memory on a GPU: buffers, copies, and where scratch comes from.

use std::{mem, ptr};

use cudarc::driver::sys;
use undivided_core::{Error, Result, ensure};

use super::driver::{Handle, RelaxedCapture, call};
use super::{Gpu, Stream};

/// Freed memory that our pool keeps. The default pool keeps none past a wait, and mapping it again costs more than
/// most kernels.
const KEPT_BYTES: u64 = 1 << 30;

/// Memory on a GPU, aligned to 256 bytes and not zeroed.
#[derive(Debug)]
pub struct Buffer {
    gpu: &'static Gpu,
    address: u64,
    bytes: usize,
    ordered_by: Option<Stream>,
}

impl Buffer {
    /// Allocated and freed in the order of `stream`, without waiting. Under capture it belongs to the graph.
    pub fn new(stream: Stream, bytes: usize) -> Result<Self> {
        let gpu = stream.gpu();
        Self::allocate(gpu, bytes, Some(stream), |address, bytes| {
            let pool = gpu.memory_pool.get(|| new_pool(gpu))?;
            // SAFETY: the pool is never destroyed, and the stream is alive.
            unsafe { call!(cuMemAllocFromPoolAsync(address, bytes, pool.0, stream.handle().cast())) }
        })
    }

    /// There at once, for any stream, and no part of a capture in progress. Dropping it waits for the GPU.
    pub fn lasting(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        // SAFETY: the pointer is to a local.
        Self::allocate(gpu, bytes, None, |address, bytes| unsafe { call!(cuMemAlloc_v2(address, bytes)) })
    }

    fn allocate(
        gpu: &'static Gpu,
        bytes: usize,
        ordered_by: Option<Stream>,
        allocate: impl FnOnce(&mut u64, usize) -> Result<()>,
    ) -> Result<Self> {
        let all = gpu.memory_bytes();
        ensure!(bytes <= all, OutOfMemory, "{bytes} bytes are needed on {gpu:?}, which has {all}");
        let (_entered, _relaxed) = (ordered_by.map_or_else(|| gpu.enter(), Stream::enter)?, RelaxedCapture::new()?);
        let mut address = 0;
        allocate(&mut address, bytes.max(1))
            .map_err(|error| Error::new(error.kind(), format!("{bytes} bytes are needed on {gpu:?}: {error}")))?;
        Ok(Self { gpu, address, bytes, ordered_by })
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let Ok(_entered) = self.ordered_by.map_or_else(|| self.gpu.enter(), Stream::enter) else { return };
        let _relaxed = RelaxedCapture::new();
        // SAFETY: the memory is ours, and is freed after the work that may use it.
        let _ = unsafe {
            match self.ordered_by {
                Some(stream) => call!(cuMemFreeAsync(self.address, stream.handle().cast())),
                None => call!(cuMemFree_v2(self.address)),
            }
        };
    }
}

fn new_pool(gpu: &Gpu) -> Result<Handle<sys::CUmemPoolHandle_st>> {
    let (mut pool, mut kept) = (ptr::null_mut(), KEPT_BYTES);
    let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    let location = [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, gpu.ordinal() as i32];
    // SAFETY: zero is each property's default. A location is a type and an id, whose names differ between versions.
    unsafe {
        let mut properties: sys::CUmemPoolProps = mem::zeroed();
        properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location = mem::transmute::<[i32; 2], sys::CUmemLocation>(location);
        call!(cuMemPoolCreate(&mut pool, &properties))?;
        call!(cuMemPoolSetAttribute(pool, threshold, (&raw mut kept).cast()))?;
    }
    Ok(Handle(pool))
}

impl Stream {
    /// Copies `bytes` to the GPU, and waits.
    ///
    /// # Safety
    /// That many bytes at `address` must be the caller's to write.
    pub unsafe fn upload(self, address: u64, bytes: &[u8]) -> Result<()> {
        let _entered = self.enter()?;
        if !bytes.is_empty() {
            // SAFETY: the caller vouches for the address, and the slice outlives the wait.
            unsafe { call!(cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), self.handle().cast())) }?;
        }
        self.synchronize()
    }

    /// Fills `bytes` from the GPU, after the stream's work so far.
    ///
    /// # Safety
    /// That many bytes at `address` must be the caller's to read.
    pub unsafe fn download(self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let _entered = self.enter()?;
        if !bytes.is_empty() {
            let to = bytes.as_mut_ptr().cast();
            // SAFETY: the caller vouches for the address, and the slice outlives the wait.
            unsafe { call!(cuMemcpyDtoHAsync_v2(to, address, bytes.len(), self.handle().cast())) }?;
        }
        self.synchronize()
    }

    /// Sets `bytes` bytes to `value`, in stream order.
    ///
    /// # Safety
    /// They must be the caller's to write.
    pub unsafe fn fill(self, address: u64, value: u8, bytes: usize) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller vouches for the memory.
        if bytes == 0 { Ok(()) } else { unsafe { call!(cuMemsetD8Async(address, value, bytes, self.handle().cast())) } }
    }

    /// Copies `bytes` bytes within the GPU, in stream order.
    ///
    /// # Safety
    /// They must be the caller's to read at `from` and to write at `to`.
    pub unsafe fn copy(self, from: u64, to: u64, bytes: usize) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller vouches for the memory.
        if bytes == 0 { Ok(()) } else { unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, bytes, self.handle().cast())) } }
    }
}

/// Where a plan's scratch comes from.
pub trait Scratch {
    /// The address of `bytes` bytes, aligned to [`SCRATCH_ALIGNMENT`](undivided_ptx::launch::SCRATCH_ALIGNMENT), for
    /// the work that `stream` gets before this is next called or dropped. They need not be zero.
    fn take(&mut self, stream: Stream, bytes: usize) -> Result<u64>;
}

/// Scratch that is allocated and freed in stream order.
#[derive(Debug, Default)]
pub struct StreamScratch(Option<Buffer>);

impl Scratch for StreamScratch {
    fn take(&mut self, stream: Stream, bytes: usize) -> Result<u64> {
        self.0 = None;
        Ok(self.0.insert(Buffer::new(stream, bytes)?).address)
    }
}

/// Scratch for one stream that stays until this is dropped, so that a graph holds only kernels. It must outlive the
/// graph's launches.
#[derive(Debug, Default)]
pub struct KeptScratch(Vec<Buffer>);

impl Scratch for KeptScratch {
    fn take(&mut self, stream: Stream, bytes: usize) -> Result<u64> {
        if let Some(kept) = self.0.iter().find(|kept| kept.bytes >= bytes) {
            return Ok(kept.address);
        }
        let buffer = Buffer::lasting(stream.gpu(), bytes)?;
        let address = buffer.address;
        self.0.push(buffer);
        Ok(address)
    }
}
