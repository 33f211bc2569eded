//! The device that a run uses: its stream, and its memory as bytes.

use std::{ptr, slice};

use rayon::prelude::*;
use undivided::internal::runtime::{self, Gpu, OwnedStream};
use undivided::{DType, Device, Result, Stream, Tensor};
use undivided_core::{View, ensure};

use crate::memory;
use crate::peak::PeakRates;

/// What GPU kernels may assume of a tensor that an allocator gave.
const ALIGNMENT: usize = 256;
const PAGE_BYTES: usize = 4096;
/// Of a tensor on a GPU, at a time, when it is compared with the host's copy.
const PIECE_BYTES: usize = 4 << 20;
/// A glance at a tensor on a GPU takes in this many pieces of this size, from its start to its end.
const GLANCE: (usize, usize) = (8, 64 << 10);
/// What the reference and a CPU kernel's tasks take for each sequence, at most.
const SEQUENCE_BYTES: u128 = 1 << 10;

pub struct BenchDevice {
    pub id: Device,
    pub path: &'static str,
    gpu: Option<runtime::Stream>,
    /// The default stream cannot be captured.
    _owned: Option<OwnedStream>,
}

/// Copies of one contiguous tensor, end to end.
pub struct Buffers<'a> {
    device: &'a BenchDevice,
    memory: Tensor,
    layout: View,
}

impl BenchDevice {
    pub fn new(id: Device) -> Result<Self> {
        let path = id.path()?;
        let owned = if let Device::Cuda(ordinal) = id { Some(OwnedStream::new(Gpu::get(ordinal)?)?) } else { None };
        Ok(Self { id, path, gpu: owned.as_ref().map(OwnedStream::stream), _owned: owned })
    }

    /// For others' kernels, which may run on a GPU that ours do not.
    ///
    /// # Safety
    /// On a GPU, `stream` must be a stream of its primary context that outlives the rig.
    pub unsafe fn borrowing(id: Device, stream: usize) -> Result<Self> {
        let gpu = if let Device::Cuda(ordinal) = id { Some(Gpu::get(ordinal)?) } else { None };
        // SAFETY: the caller vouches for the stream.
        let gpu = gpu.map(|gpu| unsafe { runtime::Stream::from_raw(gpu, ptr::with_exposed_provenance_mut(stream)) });
        Ok(Self { id, path: id.path().unwrap_or("none"), gpu, _owned: None })
    }

    pub fn gpu(&self) -> Option<runtime::Stream> {
        self.gpu
    }

    pub fn peak(&self) -> Option<PeakRates> {
        PeakRates::of(self.gpu()?.gpu())
    }

    pub fn stream(&self) -> Stream {
        // SAFETY: the stream outlives the rig, and what is made on it borrows the rig.
        let on_gpu = |stream: runtime::Stream| unsafe { Stream::from_cuda(stream.gpu().ordinal(), stream.handle()) };
        self.gpu().map_or(Device::Cpu.into(), on_gpu)
    }

    /// Waits for the work on every stream, since a contender may have used others.
    pub fn synchronize(&self) -> Result<()> {
        self.gpu().map_or(Ok(()), |stream| stream.gpu().synchronize())
    }

    /// Fails if a workload whose tensors have this many bytes, in so many sequences, cannot fit. Linux would grant the memory, and then kill
    /// the process that uses it.
    pub fn ensure_memory(&self, bytes: u128, sequences: usize) -> Result<()> {
        if let Some(gpu) = self.gpu().map(runtime::Stream::gpu) {
            let all = gpu.memory_bytes();
            ensure!(bytes <= all as u128, OutOfMemory, "{bytes} bytes are needed on {gpu:?}, which has {all}");
        }
        // The host keeps a copy of each tensor.
        let needed = if self.gpu().is_some() { bytes } else { 2 * bytes } + sequences as u128 * SEQUENCE_BYTES;
        let free = memory::free_bytes();
        ensure!(needed <= free, OutOfMemory, "{needed} bytes are needed on the host, which has {free} free");
        Ok(())
    }

    /// They hold zeros.
    pub fn allocate(&self, layout: &View, count: usize) -> Result<Buffers<'_>> {
        let step = layout.dense_bytes().next_multiple_of(ALIGNMENT);
        Ok(Buffers { device: self, memory: Tensor::zeros(DType::U8, &[count, step], self.stream())?, layout: *layout })
    }

    /// The bytes on the host: in `buffer`, which is kept because new memory is slow to touch, or where they lie.
    ///
    /// # Safety
    /// They must be readable memory on this device, and stay so.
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
    pub fn step(&self) -> usize {
        self.memory.shape()[1]
    }

    /// The copies repeat, so any index has one.
    pub fn view(&self, index: usize) -> View {
        self.layout.at(self.memory.address() + (index % self.count() * self.step()) as u64)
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

    /// A byte in which the first copy differs from `bytes`: the first, or on a GPU the first that a glance shows.
    pub fn first_difference(&self, bytes: &[u8], full: bool) -> Result<Option<usize>> {
        assert_eq!(bytes.len(), self.layout.dense_bytes());
        let (step, length) = match full || self.device.gpu().is_none() || bytes.len() <= PIECE_BYTES {
            true => (PIECE_BYTES, PIECE_BYTES),
            false => ((bytes.len() - GLANCE.1) / (GLANCE.0 - 1), GLANCE.1),
        };
        let mut buffer = Vec::new();
        for start in (0..bytes.len()).step_by(step) {
            let wanted = &bytes[start..bytes.len().min(start + length)];
            // SAFETY: the piece lies within the first copy.
            let found = unsafe { self.device.read(self.memory.address() + start as u64, wanted.len(), &mut buffer) }?;
            if found != wanted {
                return Ok(found.iter().zip(wanted).position(|(found, wanted)| found != wanted).map(|at| start + at));
            }
        }
        Ok(None)
    }

    /// Makes every float NaN, in the order of the stream.
    pub fn poison(&mut self) -> Result<()> {
        let (address, length) = (self.memory.address(), self.count() * self.step());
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
