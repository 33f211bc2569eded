//! The GPUs of this machine, and what the runtime keeps for each.

use std::ffi::CStr;
use std::fmt;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use undivided_core::{Error, ErrorKind, Result};

use super::context::Contexts;
use super::driver::{self, Handle, Lazy, call};
use super::faults::FaultRecord;
use crate::plan::Chip;

/// One GPU. Looking at it makes no context there; the first work does.
pub struct Gpu {
    ordinal: usize,
    pub(super) device: sys::CUdevice,
    name: String,
    chips: Chips,
    memory_bytes: usize,
    pub(super) contexts: Contexts,
    pub(super) memory_pool: Lazy<Handle<sys::CUmemPoolHandle_st>>,
    pub(super) faults: Lazy<FaultRecord>,
}

/// Whether `UNDIVIDED_PATH` holds every GPU to the mma path.
pub fn is_mma_forced() -> bool {
    std::env::var_os("UNDIVIDED_PATH").is_some_and(|path| path == "mma")
}

/// A chip as it is, and as [`is_mma_forced`] makes it.
pub(super) struct Chips {
    own: Chip,
    mma_only: Chip,
}

impl Chips {
    pub fn new(own: Chip) -> Self {
        Self { own, mma_only: Chip { mma_only: true, ..own } }
    }

    pub fn current(&self) -> &Chip {
        if is_mma_forced() { &self.mma_only } else { &self.own }
    }
}

fn attribute(device: sys::CUdevice, which: Attribute) -> Result<u32> {
    let mut value = 0;
    // SAFETY: the pointer is to a local.
    unsafe { call!(cuDeviceGetAttribute(&mut value, which, device)) }.map(|()| value as u32)
}

impl Gpu {
    /// Every GPU that the driver shows, or why there is none.
    pub fn all() -> Result<&'static [Gpu]> {
        static ALL: Lazy<Vec<Gpu>> = Lazy::new();
        driver::ensure_not_forked()?;
        let all = ALL.get(|| {
            driver::version()?;
            let mut count = 0;
            // SAFETY: the pointer is to a local.
            unsafe { call!(cuDeviceGetCount(&mut count)) }?;
            (0..count).map(Self::describe).collect()
        });
        Ok(all?)
    }

    pub fn get(ordinal: usize) -> Result<&'static Gpu> {
        let all = Self::all()?;
        let missing = || format!("expected one of the {} GPUs that the driver shows, got cuda:{ordinal}", all.len());
        all.get(ordinal).ok_or_else(|| Error::new(ErrorKind::Value, missing()))
    }

    fn describe(ordinal: i32) -> Result<Self> {
        let (mut device, mut name, mut memory_bytes) = (0, [0u8; 256], 0);
        // SAFETY: the pointers are to locals, and the name's length is given.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
            call!(cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
        }
        let attribute = |which| attribute(device, which);
        let chip = Chip::new(
            (
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?.into(),
        );
        Ok(Self {
            ordinal: ordinal as usize,
            device,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            chips: Chips::new(chip),
            memory_bytes,
            contexts: Contexts::new(),
            memory_pool: Lazy::new(),
            faults: Lazy::new(),
        })
    }

    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The whole GPU. A green context's stream has only a part.
    pub fn chip(&self) -> &Chip {
        self.chips.current()
    }

    pub(super) fn whole_chip(&self) -> &Chip {
        &self.chips.own
    }

    /// All of its memory, free or not.
    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    /// Waits for the work on all of its streams, and reports a fault.
    pub fn synchronize(&'static self) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the context is current.
        unsafe { call!(cuCtxSynchronize()) }
    }

    /// Its peak clock in hertz, and its peak memory bandwidth in bytes a second.
    pub fn top_speeds(&self) -> Result<(f64, f64)> {
        let number = |which| attribute(self.device, which).map(f64::from);
        let transfers = 2e3 * number(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?;
        let bus_bytes = number(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)? / 8.0;
        Ok((1e3 * number(Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?, transfers * bus_bytes))
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "cuda:{} ({})", self.ordinal, self.name)
    }
}
