//! Kernels, built and compiled once for each context.

use std::ffi::{CStr, CString, c_void};
use std::hash::Hash;
use std::io::Write;
use std::ptr;
use std::sync::{PoisonError, RwLock};
use std::time::Instant;

use cudarc::driver::sys::{self, CUfunction_attribute, CUjit_option};
use rustc_hash::FxHashMap;
use undivided_core::{Error, ErrorKind, Result};
use undivided_ptx::launch::Kernel;

use super::context::Context;
use super::driver::{Handle, Lazy, RelaxedCapture, call};
use crate::kernels::Variant;

/// What a launch names its kernel by.
pub trait KernelKey: Clone + Eq + Hash {
    fn kernel(&self) -> Kernel;
    fn cache(context: &Context) -> &Cache<Self>;
    /// For the log: what tells it from other kernels of its name.
    fn describe(&self) -> String;
}

impl KernelKey for Variant {
    fn kernel(&self) -> Kernel {
        self.build()
    }

    fn cache(context: &Context) -> &Cache<Self> {
        &context.variants
    }

    fn describe(&self) -> String {
        format!("{self:?}")
    }
}

impl KernelKey for Kernel {
    fn kernel(&self) -> Kernel {
        self.clone()
    }

    fn cache(context: &Context) -> &Cache<Self> {
        &context.kernels
    }

    fn describe(&self) -> String {
        format!("{} threads, {} bytes of shared memory", self.threads, self.shared_bytes)
    }
}

/// A compiled kernel. Its module is never unloaded, since a graph may hold it.
pub(super) struct Function {
    pub name: String,
    pub handle: Handle<sys::CUfunc_st>,
    pub threads: u32,
    pub shared_bytes: u32,
}

impl Function {
    /// A launch on the default stream, with no attributes.
    pub fn config(&self, blocks: u32) -> sys::CUlaunchConfig {
        sys::CUlaunchConfig {
            gridDimX: blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            hStream: ptr::null_mut(),
            attrs: ptr::null_mut(),
            numAttrs: 0,
        }
    }
}

/// Each entry has a lock of its own, so that different kernels compile at the same time.
pub struct Cache<K>(RwLock<FxHashMap<K, &'static Lazy<Function>>>);

impl<K: KernelKey> Cache<K> {
    pub(super) fn new() -> Self {
        Self(RwLock::default())
    }

    /// The cache's context must be current.
    pub(super) fn function(&self, key: &K) -> Result<&'static Function> {
        let known = self.0.read().unwrap_or_else(PoisonError::into_inner).get(key).copied();
        let entry = known.unwrap_or_else(|| {
            let mut entries = self.0.write().unwrap_or_else(PoisonError::into_inner);
            *entries.entry(key.clone()).or_insert_with(|| Box::leak(Box::new(Lazy::new())))
        });
        entry.get(|| {
            let start = Instant::now();
            compile(key.kernel()).inspect(|function| log(key, function, start))
        })
    }
}

/// With `UNDIVIDED_LOG_COMPILES=1`, a line on standard error for each kernel.
fn log(key: &impl KernelKey, Function { name, .. }: &Function, start: Instant) {
    if std::env::var_os("UNDIVIDED_LOG_COMPILES").is_some_and(|value| value == "1") {
        let line = format!("undivided: compiled {name} in {} ms: {}\n", start.elapsed().as_millis(), key.describe());
        // A closed log must not fail the call.
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
}

pub(super) fn compile(Kernel { name, text, threads, shared_bytes }: Kernel) -> Result<Function> {
    let terminated = |text: &str| {
        CString::new(text).map_err(|_| Error::new(ErrorKind::Device, format!("kernel {name} holds a zero byte")))
    };
    let (entry, text) = (terminated(&name)?, terminated(&text)?);
    let mut log = vec![0u8; 8 << 10];
    let mut options = [CUjit_option::CU_JIT_ERROR_LOG_BUFFER, CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values: [*mut c_void; 2] = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len() - 1)];
    let (mut module, mut function) = (ptr::null_mut(), ptr::null_mut());
    let _relaxed = RelaxedCapture::new()?;
    let mut load = || {
        let opt_in = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: both strings end in zero, and the log is as long as the options say.
        unsafe {
            call!(cuModuleLoadDataEx(&mut module, text.as_ptr().cast(), 2, options.as_mut_ptr(), values.as_mut_ptr()))?;
            call!(cuModuleGetFunction(&mut function, module, entry.as_ptr()))?;
            call!(cuFuncSetAttribute(function, opt_in, shared_bytes as i32))
        }
    };
    load().map_err(|error| {
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        Error::new(error.kind(), format!("the driver could not compile kernel {name}: {error}\n{log}").trim_end())
    })?;
    Ok(Function { name, handle: Handle(function), threads, shared_bytes })
}
