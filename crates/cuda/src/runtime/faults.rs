//! The place in host memory where kernels record a bad length, which the host reads without waiting.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicI32, Ordering};

use cudarc::driver::sys::{CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE};
use undivided_core::{Error, ErrorKind, Result};

use super::Stream;
use super::driver::call;
use crate::kernels::Fault;

type Words = [AtomicI32; Fault::WORDS];

pub(super) struct FaultRecord {
    words: &'static Words,
    pub device_address: u64,
}

impl FaultRecord {
    /// A context that is never destroyed must be current.
    pub fn new() -> Result<Self> {
        let (mut host, mut device_address) = (null_mut(), 0);
        // SAFETY: the pointers are to locals. The memory is aligned to a page, and never freed.
        unsafe {
            call!(cuMemHostAlloc(&mut host, size_of::<Words>(), CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP))?;
            call!(cuMemHostGetDevicePointer_v2(&mut device_address, host, 0))?;
            host.write_bytes(0, size_of::<Words>());
            Ok(Self { words: &*host.cast(), device_address })
        }
    }

    /// Raises a fault once. An error would invalidate a capture, so there it waits for a later call. The stream's
    /// context must be current.
    pub fn raise(&self, stream: Stream) -> Result<()> {
        if self.words[0].load(Ordering::Acquire) == 0 || stream.capture_in_progress()?.is_some() {
            return Ok(());
        }
        let [_, index, value, limit] = self.words.each_ref().map(|word| word.load(Ordering::Relaxed));
        let Some(fault) = Fault::from_record([self.words[0].swap(0, Ordering::AcqRel), index, value, limit]) else {
            return Ok(());
        };
        let message = format!(
            "in an earlier call on cuda:{}, {fault}. {}, and this call was not run. \
             UNDIVIDED_CHECK=1 raises the error in the call that causes it",
            stream.gpu().ordinal(),
            fault.consequence()
        );
        Err(Error::new(ErrorKind::Value, message))
    }
}
