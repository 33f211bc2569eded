//! DLPack's C exchange table, version 1: a framework's tensors, stream and allocator without running any Python.

use std::ffi::{c_char, c_void};
use std::ptr::{self, NonNull};
use std::slice;

use pyo3::prelude::*;
use undivided::raw::View;
use undivided::{DType, Device};

const CPU: i32 = 1;
const CUDA: i32 = 2;

#[repr(C)]
struct DlTensor {
    data: *mut c_void,
    device_type: i32,
    ordinal: i32,
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct DlManagedTensor {
    version: [u32; 2],
    manager: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut DlManagedTensor)>,
    flags: u64,
    tensor: DlTensor,
}

type SetError = extern "C" fn(*mut c_void, *const c_char, *const c_char);

#[repr(C)]
pub struct Exchange {
    version: [u32; 2],
    previous: usize,
    allocate: unsafe extern "C" fn(*mut DlTensor, *mut *mut DlManagedTensor, *mut c_void, SetError) -> i32,
    owned_export: usize,
    import: usize,
    borrowed_export: Option<unsafe extern "C" fn(*mut pyo3::ffi::PyObject, *mut DlTensor) -> i32>,
    current_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> i32,
}

impl DlTensor {
    const UNSET: Self = Self {
        data: ptr::null_mut(),
        device_type: 0,
        ordinal: 0,
        rank: 0,
        code: 0,
        bits: 0,
        lanes: 1,
        shape: ptr::null(),
        strides: ptr::null(),
        byte_offset: 0,
    };

    fn address(&self) -> u64 {
        self.data.expose_provenance() as u64 + self.byte_offset
    }

    fn dtype(&self) -> Option<DType> {
        match (self.code, self.bits, self.lanes) {
            (0, 32, 1) => Some(DType::I32),
            (0, 64, 1) => Some(DType::I64),
            (1, 8, 1) => Some(DType::U8),
            (2, 16, 1) => Some(DType::F16),
            (2, 32, 1) => Some(DType::F32),
            (4, 16, 1) => Some(DType::Bf16),
            (6, 8, 1) => Some(DType::Bool),
            (10, 8, 1) => Some(DType::F8E4M3),
            _ => None,
        }
    }
}

impl Exchange {
    /// The table in a type's `__dlpack_c_exchange_api__`, if it is of a version that we know.
    pub fn in_capsule(capsule: &Bound<PyAny>) -> Option<&'static Self> {
        // SAFETY: any object may be passed.
        let table = unsafe { pyo3::ffi::PyCapsule_GetPointer(capsule.as_ptr(), c"dlpack_exchange_api".as_ptr()) };
        let table = succeeded(capsule.py(), !table.is_null()).map(|()| table)?;
        // SAFETY: every version's table starts with its version, and lives as long as the process.
        unsafe { (size_of::<isize>() == size_of::<i64>() && *table.cast::<u32>() == 1).then(|| &*table.cast()) }
    }

    /// Where a tensor says that it lies, unless anything about that is unusual.
    ///
    /// # Safety
    /// `tensor` must be of the type whose table this is.
    pub unsafe fn export(&self, tensor: &Bound<PyAny>) -> Option<(View, Device)> {
        let mut exported = DlTensor::UNSET;
        // SAFETY: the caller vouches for the type, and the GIL is held.
        succeeded(tensor.py(), unsafe { self.borrowed_export?(tensor.as_ptr(), &mut exported) } == 0)?;
        let device = match exported.device_type {
            CPU => Device::Cpu,
            CUDA => Device::Cuda(exported.ordinal.try_into().ok()?),
            _ => return None,
        };
        if exported.data.is_null() || exported.shape.is_null() || exported.strides.is_null() {
            return None;
        }
        let rank = exported.rank.try_into().ok()?;
        // SAFETY: both have an entry for each axis until Python next runs, and `isize` is 64 bits wide.
        let (shape, strides) = unsafe {
            (slice::from_raw_parts(exported.shape.cast(), rank), slice::from_raw_parts(exported.strides.cast(), rank))
        };
        Some((View::new("", exported.address(), exported.dtype()?, shape, strides).ok()?, device))
    }

    /// The framework's current stream on a GPU.
    pub fn stream(&self, py: Python, ordinal: usize) -> Option<*mut c_void> {
        let mut stream = ptr::null_mut();
        // SAFETY: the pointer is to a local, and the GIL is held.
        succeeded(py, unsafe { (self.current_stream)(CUDA, ordinal as i32, &mut stream) } == 0).map(|()| stream)
    }

    /// Bytes on a GPU from the framework's allocator, for its current stream. The GIL is not needed.
    pub fn allocate(&self, ordinal: usize, bytes: usize) -> Option<Allocation> {
        extern "C" fn ignore(_: *mut c_void, _: *const c_char, _: *const c_char) {}
        let (shape, mut made) = (bytes.try_into().ok()?, ptr::null_mut());
        let (device_type, ordinal) = (CUDA, ordinal as i32);
        let mut prototype =
            DlTensor { device_type, ordinal, rank: 1, code: 1, bits: 8, shape: &shape, ..DlTensor::UNSET };
        // SAFETY: the pointers are to locals.
        let status = unsafe { (self.allocate)(&mut prototype, &mut made, ptr::null_mut(), ignore) };
        NonNull::new(made).filter(|_| status == 0).map(Allocation)
    }
}

/// Clears the exception of a call that failed: the Python function that is asked next raises a clearer one.
fn succeeded(py: Python, success: bool) -> Option<()> {
    if !success {
        drop(PyErr::take(py));
    }
    success.then_some(())
}

/// Goes back to the framework's allocator when it is dropped.
pub struct Allocation(NonNull<DlManagedTensor>);

impl Allocation {
    pub fn address(&self) -> u64 {
        // SAFETY: the tensor is ours until it is dropped.
        unsafe { self.0.as_ref() }.tensor.address()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the tensor is ours, and is deleted once.
        unsafe {
            if let Some(delete) = self.0.as_ref().deleter {
                delete(self.0.as_ptr());
            }
        }
    }
}
