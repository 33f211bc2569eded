//! The device that a run uses: its stream, and its memory as bytes.

use std::{ptr, slice};

use undivided::internal::runtime::{self, Gpu, OwnedStream};
use undivided::{DType, Device, Result, Stream, Tensor};
use undivided_core::View;

/// What GPU kernels may assume of a tensor that an allocator gave.
const ALIGNMENT: usize = 256;

pub struct Rig {
    pub device: Device,
    pub path: &'static str,
    /// The default stream cannot be captured.
    owned: Option<OwnedStream>,
}

/// Copies of one contiguous tensor, end to end.
pub struct Copies<'a> {
    rig: &'a Rig,
    memory: Tensor,
    layout: View,
}

impl Rig {
    pub fn new(device: Device) -> Result<Self> {
        let path = device.path()?;
        let owned = if let Device::Cuda(ordinal) = device { Some(OwnedStream::new(Gpu::get(ordinal)?)?) } else { None };
        Ok(Self { device, path, owned })
    }

    pub fn gpu(&self) -> Option<runtime::Stream> {
        self.owned.as_ref().map(OwnedStream::stream)
    }

    pub fn stream(&self) -> Stream {
        // SAFETY: the stream is ours, and what is made on it borrows the rig.
        let on_gpu = |stream: runtime::Stream| unsafe { Stream::from_cuda(stream.gpu().ordinal(), stream.handle()) };
        self.gpu().map_or(Device::Cpu.into(), on_gpu)
    }

    pub fn synchronize(&self) -> Result<()> {
        self.stream().synchronize()
    }

    /// They hold zeros.
    pub fn allocate(&self, layout: &View, count: usize) -> Result<Copies<'_>> {
        let step = layout.dense_bytes().next_multiple_of(ALIGNMENT);
        Ok(Copies { rig: self, memory: Tensor::zeros(DType::U8, &[count, step], self.stream())?, layout: *layout })
    }

    /// # Safety
    /// `view` must be of contiguous, readable memory on this device.
    pub unsafe fn download(&self, view: &View) -> Result<Vec<u8>> {
        let Some(stream) = self.gpu() else {
            let start = ptr::with_exposed_provenance(view.address as usize);
            // SAFETY: the caller vouches for the memory.
            return Ok(unsafe { slice::from_raw_parts(start, view.dense_bytes()) }.to_vec());
        };
        let mut bytes = vec![0; view.dense_bytes()];
        // SAFETY: as above.
        unsafe { stream.download(view.address, &mut bytes) }.map(|()| bytes)
    }
}

impl Copies<'_> {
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
                match self.rig.gpu() {
                    Some(stream) if address == first => stream.upload(address, bytes)?,
                    Some(stream) => stream.copy(first, address, length)?,
                    None => bytes.as_ptr().copy_to(ptr::with_exposed_provenance_mut(address as usize), length),
                }
            }
        }
        Ok(())
    }

    /// Makes every float NaN, in the order of the stream.
    pub fn poison(&mut self) -> Result<()> {
        let (address, length) = (self.memory.address(), self.count() * self.step());
        // SAFETY: just these bytes are ours.
        unsafe {
            match self.rig.gpu() {
                Some(stream) => stream.fill(address, 0xFF, length)?,
                None => ptr::with_exposed_provenance_mut::<u8>(address as usize).write_bytes(0xFF, length),
            }
        }
        Ok(())
    }
}
