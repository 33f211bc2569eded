//! The memory behind an owned tensor.

use std::alloc::{self, Layout};
use std::ptr::{self, NonNull};

use undivided_core::View;
use undivided_cuda::runtime::Buffer;

use crate::{Error, ErrorKind, Result, Stream};

/// A cache line, and the widest vector.
const HOST_ALIGNMENT: usize = 64;

/// Bytes that are not zeroed.
#[derive(Debug)]
pub(crate) enum Storage {
    Host(NonNull<u8>, Layout),
    Gpu(Buffer),
}

// SAFETY: it owns its bytes, as a `Box` would.
unsafe impl Send for Storage {}
// SAFETY: as above.
unsafe impl Sync for Storage {}

fn no_host_memory(bytes: usize) -> Error {
    Error::new(ErrorKind::OutOfMemory, format!("out of host memory for {bytes} bytes"))
}

/// Asks for huge pages behind a new tensor on the host, if it is so large that allocators map it afresh. Its first
/// writes would otherwise spend longer on page faults than a softmax takes.
pub fn prefer_huge_pages(address: u64, bytes: usize) {
    const MAPPED_AFRESH: usize = 32 << 20;
    const HUGE_PAGE: usize = 2 << 20;
    if bytes >= MAPPED_AFRESH {
        let skipped = (address as usize).wrapping_neg() % HUGE_PAGE;
        let whole = (address as usize + skipped, (bytes - skipped) / HUGE_PAGE * HUGE_PAGE);
        #[cfg(target_os = "linux")]
        // SAFETY: this advice changes no memory's contents or validity, and a refusal does no harm.
        unsafe {
            libc::madvise(std::ptr::without_provenance_mut(whole.0), whole.1, libc::MADV_HUGEPAGE)
        };
        #[cfg(not(target_os = "linux"))]
        let _ = whole;
    }
}

/// Fills a tensor with zeros.
///
/// # Safety
/// `view` must be dense, and the caller's to write on `stream`.
pub(crate) unsafe fn clear(view: &View, stream: Stream) -> Result<()> {
    let bytes = view.dense_bytes();
    // SAFETY: the tensor has just these bytes.
    unsafe {
        match stream.on_gpu()? {
            Some(stream) => stream.fill(view.address, 0, bytes)?,
            None => ptr::with_exposed_provenance_mut::<u8>(view.address as usize).write_bytes(0, bytes),
        }
    }
    Ok(())
}

impl Storage {
    pub fn new(bytes: usize, stream: Stream) -> Result<Self> {
        if let Some(stream) = stream.on_gpu()? {
            return Buffer::new(stream, bytes).map(Self::Gpu);
        }
        let layout = Layout::from_size_align(bytes.max(1), HOST_ALIGNMENT).map_err(|_| no_host_memory(bytes))?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc(layout) });
        let storage = start.map(|start| Self::Host(start, layout)).ok_or_else(|| no_host_memory(bytes))?;
        prefer_huge_pages(storage.address(), bytes);
        Ok(storage)
    }

    pub fn address(&self) -> u64 {
        match self {
            Self::Host(start, _) => start.as_ptr().expose_provenance() as u64,
            Self::Gpu(buffer) => buffer.address(),
        }
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if let Self::Host(start, layout) = *self {
            // SAFETY: it was allocated with this layout.
            unsafe { alloc::dealloc(start.as_ptr(), layout) };
        }
    }
}
