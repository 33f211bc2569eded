//! The device under test: its stream, and raw buffers on it.

use std::{ptr, slice};

use rayon::prelude::*;
use undivided::internal::runtime::{self, Gpu, OwnedStream};
use undivided::raw::ExternalPool;
use undivided::{DType, Device, Result, Stream, Tensor};
use undivided_core::{View, ensure};

use crate::memory;
use crate::peak::PeakRates;

/// The alignment that GPU kernels may assume of an allocation.
const ALIGNMENT: usize = 256;
const PAGE_BYTES: usize = 4096;
/// A GPU tensor is downloaded in chunks of this size to compare it with the host's copy.
const CHUNK_BYTES: usize = 4 << 20;
/// A spot check of a GPU tensor reads this many evenly spaced chunks of this size.
const SPOT_CHECKS: usize = 8;
const SPOT_CHECK_BYTES: usize = 64 << 10;
/// The most host memory that the reference and the CPU kernels take for each sequence.
const SEQUENCE_BYTES: u128 = 1 << 10;

pub struct BenchDevice {
    pub id: Device,
    pub path: &'static str,
    /// The peers' threads on the CPU.
    pub thread_pool: Option<ExternalPool>,
    gpu: Option<runtime::Stream>,
    /// A stream of our own, since the default stream cannot be captured in a graph.
    _owned: Option<OwnedStream>,
}

/// Copies of one contiguous tensor, one for each input set, in one allocation.
pub struct Buffers<'a> {
    device: &'a BenchDevice,
    memory: Tensor,
    layout: View,
}

impl BenchDevice {
    pub fn new(id: Device) -> Result<Self> {
        let path = id.path()?;
        let owned = if let Device::Cuda(ordinal) = id { Some(OwnedStream::new(Gpu::get(ordinal)?)?) } else { None };
        Ok(Self { id, path, thread_pool: None, gpu: owned.as_ref().map(OwnedStream::stream), _owned: owned })
    }

    /// Borrows the caller's stream. Users' kernels may run on a GPU that ours do not support.
    ///
    /// # Safety
    /// On a GPU, `stream` must belong to its primary context and outlive the result.
    pub unsafe fn on_stream(id: Device, stream: usize) -> Result<Self> {
        let gpu = if let Device::Cuda(ordinal) = id { Some(Gpu::get(ordinal)?) } else { None };
        // SAFETY: the caller vouches for the stream.
        let gpu = gpu.map(|gpu| unsafe { runtime::Stream::from_raw(gpu, ptr::with_exposed_provenance_mut(stream)) });
        Ok(Self { id, path: id.path().unwrap_or("none"), thread_pool: None, gpu, _owned: None })
    }

    pub fn gpu(&self) -> Option<runtime::Stream> {
        self.gpu
    }

    pub fn peak(&self) -> Option<PeakRates> {
        PeakRates::of(self.gpu()?.gpu())
    }

    pub fn stream(&self) -> Stream {
        // SAFETY: the stream outlives `self`, which every allocation on it borrows.
        let on_gpu = |stream: runtime::Stream| unsafe { Stream::from_cuda(stream.gpu().ordinal(), stream.handle()) };
        self.gpu().map_or(Device::Cpu.into(), on_gpu)
    }

    /// Waits for all streams, since an implementation may have used its own.
    pub fn synchronize(&self) -> Result<()> {
        self.gpu().map_or(Ok(()), |stream| stream.gpu().synchronize())
    }

    /// Fails if a workload of this many bytes and sequences cannot fit. Linux would overcommit, and then kill the
    /// process.
    pub fn ensure_memory(&self, bytes: u128, sequences: usize) -> Result<()> {
        if let Some(gpu) = self.gpu().map(runtime::Stream::gpu) {
            let all = gpu.memory_bytes();
            ensure!(bytes <= all as u128, OutOfMemory, "expected at most the {all} bytes of {gpu:?}, got {bytes}");
        }
        // The host keeps a copy of each tensor.
        let needed = if self.gpu().is_some() { bytes } else { 2 * bytes } + sequences as u128 * SEQUENCE_BYTES;
        let free = memory::free_bytes();
        ensure!(needed <= free, OutOfMemory, "expected at most the host's {free} free bytes, got {needed}");
        Ok(())
    }

    /// Allocates `count` zeroed copies of a tensor.
    pub fn allocate(&self, layout: &View, count: usize) -> Result<Buffers<'_>> {
        let stride = layout.dense_bytes().next_multiple_of(ALIGNMENT);
        Ok(Buffers {
            device: self,
            memory: Tensor::zeros(DType::U8, &[count, stride], self.stream())?,
            layout: *layout,
        })
    }

    /// Reads device memory: in place on a CPU, or else by a download into `buffer`, which is reused to avoid page
    /// faults.
    ///
    /// # Safety
    /// The range must be readable memory on this device for `'a`.
    pub unsafe fn read<'a>(&self, address: u64, length: usize, buffer: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        let Some(stream) = self.gpu() else {
            // SAFETY: the caller vouches for the memory.
            return Ok(unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address as usize), length) });
        };
        if buffer.len() < length {
            *buffer = vec![0; length];
            buffer.par_iter_mut().step_by(PAGE_BYTES).for_each(|byte| *std::hint::black_box(byte) = 1);
        }
        // SAFETY: as above.
        unsafe { stream.download(address, &mut buffer[..length]) }.map(|()| &buffer[..length])
    }
}

impl Buffers<'_> {
    pub fn count(&self) -> usize {
        self.memory.shape()[0]
    }

    /// The bytes from one copy to the next.
    pub fn stride(&self) -> usize {
        self.memory.shape()[1]
    }

    /// The index wraps around.
    pub fn view(&self, index: usize) -> View {
        self.layout.at(self.memory.address() + (index % self.count() * self.stride()) as u64)
    }

    /// Writes `bytes` to every copy.
    pub fn upload(&mut self, bytes: &[u8]) -> Result<()> {
        assert_eq!(bytes.len(), self.layout.dense_bytes());
        let (first, length) = (self.view(0).address, bytes.len());
        for address in (0..self.count()).map(|index| self.view(index).address) {
            // SAFETY: each copy is ours, and has room for just these bytes.
            unsafe {
                match self.device.gpu() {
                    Some(stream) if address == first => stream.upload(address, bytes)?,
                    Some(stream) => stream.copy(first, address, length)?,
                    None => bytes.as_ptr().copy_to(ptr::with_exposed_provenance_mut(address as usize), length),
                }
            }
        }
        Ok(())
    }

    /// The offset of a byte in which the first copy differs from `bytes`. Unless `full` is set, a large GPU tensor is
    /// only spot-checked.
    pub fn first_difference(&self, bytes: &[u8], full: bool) -> Result<Option<usize>> {
        assert_eq!(bytes.len(), self.layout.dense_bytes());
        let (stride, length) = match full || self.device.gpu().is_none() || bytes.len() <= CHUNK_BYTES {
            true => (CHUNK_BYTES, CHUNK_BYTES),
            false => ((bytes.len() - SPOT_CHECK_BYTES) / (SPOT_CHECKS - 1), SPOT_CHECK_BYTES),
        };
        let mut buffer = Vec::new();
        for start in (0..bytes.len()).step_by(stride) {
            let wanted = &bytes[start..bytes.len().min(start + length)];
            // SAFETY: the chunk lies within the first copy.
            let found = unsafe { self.device.read(self.memory.address() + start as u64, wanted.len(), &mut buffer) }?;
            if found != wanted {
                return Ok(found.iter().zip(wanted).position(|(found, wanted)| found != wanted).map(|at| start + at));
            }
        }
        Ok(None)
    }

    /// Fills every copy with NaN, in stream order.
    pub fn poison(&mut self) -> Result<()> {
        let (address, length) = (self.memory.address(), self.count() * self.stride());
        // SAFETY: just these bytes are ours.
        unsafe {
            match self.device.gpu() {
                Some(stream) => stream.fill(address, 0xFF, length)?,
                None => ptr::with_exposed_provenance_mut::<u8>(address as usize).write_bytes(0xFF, length),
            }
        }
        Ok(())
    }
}
