//! Loading the driver, and turning its statuses into errors.

use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use cudarc::driver::sys::{CUresult, CUstreamCaptureMode};
use undivided_core::{Error, ErrorKind, Result, ensure};

use super::symbols::{self, DRIVER, LIBRARY};

/// CUDA 12.4, the first to compile PTX ISA 8.4.
const OLDEST_VERSION: i32 = 12040;
const WHAT_TO_INSTALL: &str = "install NVIDIA driver 550 or newer (CUDA 12.4); no CUDA toolkit is needed";
const AFTER_FORK: &str = "CUDA cannot be used in a process forked after its parent started CUDA; start workers with \
                          \"spawn\", or fork before the first use of the GPU";

static FORKED: AtomicBool = AtomicBool::new(false);

/// Calls a function of the driver, with a `Result` that names it.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::runtime::driver::checked(stringify!($function), $crate::runtime::symbols::$function($($argument),*))
    };
}
pub(super) use call;

#[inline]
pub(super) fn checked(function: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(failure(function, status)) }
}

#[cold]
pub(super) fn failure(function: &str, status: CUresult) -> Error {
    let mut text = std::ptr::null();
    // SAFETY: the driver stores a static string, or leaves null.
    let meaning = unsafe {
        let _ = symbols::cuGetErrorString(status, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let message = format!("{function} failed: {} (CUDA error {})", meaning.to_string_lossy(), status as u32);
    let advised = |advice: &str| Error::new(ErrorKind::Device, format!("{message}; {advice}"));
    match status {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::new(ErrorKind::OutOfMemory, message),
        // We always call cuInit first, so another library of the parent's had started CUDA.
        CUresult::CUDA_ERROR_NOT_INITIALIZED => advised(AFTER_FORK),
        CUresult::CUDA_ERROR_STUB_LIBRARY => advised(WHAT_TO_INSTALL),
        CUresult::CUDA_ERROR_NO_DEVICE => advised("check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows a GPU"),
        CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => advised("if the driver was just updated, reboot"),
        _ => Error::new(ErrorKind::Device, message),
    }
}

/// Starts the driver if need be, and gives its CUDA version, major and minor.
pub fn version() -> Result<(u32, u32)> {
    static STARTED: OnceLock<Result<(u32, u32)>> = OnceLock::new();
    ensure_not_forked()?;
    STARTED.get_or_init(start).clone()
}

pub(super) fn ensure_not_forked() -> Result<()> {
    ensure!(!FORKED.load(Ordering::Relaxed), Device, "{AFTER_FORK}");
    Ok(())
}

fn start() -> Result<(u32, u32)> {
    ensure!(DRIVER.is_some(), Device, "no NVIDIA driver was found ({LIBRARY} does not load); {WHAT_TO_INSTALL}");
    let mut version = 0;
    // SAFETY: every driver has this function, and it needs no cuInit.
    let status = unsafe { symbols::cuDriverGetVersion(&mut version) };
    ensure!(status == CUresult::CUDA_SUCCESS, Device, "the CUDA library found is no driver; {WHAT_TO_INSTALL}");
    let (major, minor) = (version as u32 / 1000, version as u32 % 1000 / 10);
    ensure!(version >= OLDEST_VERSION, Device, "expected CUDA 12.4, got {major}.{minor}; {WHAT_TO_INSTALL}");
    // SAFETY: it takes no pointer.
    unsafe { call!(cuInit(0)) }?;
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            FORKED.store(true, Ordering::Relaxed);
        }
        // SAFETY: the handler only stores to an atomic.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
    Ok((major, minor))
}

/// While this lives, the thread may allocate and load modules without invalidating a graph capture, its own or another
/// thread's.
pub(super) struct RelaxedCapture(CUstreamCaptureMode);

impl RelaxedCapture {
    pub fn new() -> Result<Self> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        Ok(Self(mode))
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        // SAFETY: the pointer is to a field.
        let _ = unsafe { symbols::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}

/// A handle that the driver lets any thread use.
#[derive(Debug)]
pub(super) struct Handle<T>(pub *mut T);

// SAFETY: the driver's functions are thread-safe, and we never look behind the pointer.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Copy for Handle<T> {}
impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

/// No lock here guards anything that a panic could leave half changed.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A value made on first use. A failure, such as too little memory, is not kept: the next use tries again.
pub(super) struct Lazy<T> {
    value: OnceLock<T>,
    making: Mutex<()>,
}

impl<T> Lazy<T> {
    pub const fn new() -> Self {
        Self { value: OnceLock::new(), making: Mutex::new(()) }
    }

    pub fn get(&self, make: impl FnOnce() -> Result<T>) -> Result<&T> {
        if let Some(value) = self.value.get() {
            return Ok(value);
        }
        let _alone = lock(&self.making);
        match self.value.get() {
            Some(value) => Ok(value),
            None => make().map(|value| self.value.get_or_init(|| value)),
        }
    }
}
