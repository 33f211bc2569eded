//! The C interface between a user's library and `undivided.lab.load`, which mirrors these structs.
//!
//! This module is internal. A change to it needs a new version in the symbols' prefix.

use std::ffi::{CStr, CString, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use undivided::internal::panic_text;
use undivided::{DType, Device, Error, ErrorKind, Result, Stream, TensorView};
use undivided_core::{View, ensure};

use crate::{Call, Plan};

/// Makes operations loadable from Python, in a crate whose `crate-type` has `cdylib`.
///
/// After `export!(gemm)`, `undivided.lab.load("libmine.so", "gemm")` gives a function of torch tensors, and the command
/// takes `--kernel libmine.so:gemm`.
#[macro_export]
macro_rules! export {
    ($($operation:ident),+ $(,)?) => {$(
        const _: () = {
            #[unsafe(export_name = concat!("undivided_1_", stringify!($operation)))]
            unsafe extern "C" fn exported(request: &$crate::export::Request) {
                // SAFETY: the loader vouches for the request, and whoever loads a library for its kernels.
                unsafe { request.serve($operation) }
            }
        };
    )+};
}

const DTYPES: [DType; 7] = [DType::F16, DType::Bf16, DType::F32, DType::I32, DType::I64, DType::Bool, DType::U8];

/// A tensor, or with `text` an option. A null `keyword` makes it positional.
#[repr(C)]
struct Argument {
    keyword: *const c_char,
    text: *const c_char,
    dtype: *const c_char,
    address: u64,
    rank: usize,
    shape: [usize; 4],
    strides: [isize; 4],
}

/// One call.
#[repr(C)]
pub struct Request {
    arguments: *const Argument,
    count: usize,
    /// Negative for the CPU.
    gpu: i64,
    stream: *mut c_void,
    seed: u64,
    /// From a type's name, a rank, a shape and whether it is an output. It writes the address, and says if it could.
    allocate: unsafe extern "C" fn(*const c_char, usize, *const usize, bool, *mut u64) -> bool,
    /// Is given an error's kind and its message.
    fail: unsafe extern "C" fn(*const c_char, *const c_char),
}

fn terminated(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

/// # Safety
/// `pointer` must be null or a C string.
unsafe fn text(pointer: *const c_char) -> Option<String> {
    // SAFETY: the caller vouches for the string.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned())
}

impl Argument {
    unsafe fn added_to<'a>(&self, call: Call<'a>, stream: Stream) -> Result<Call<'a>> {
        // SAFETY: the loader vouches for the strings.
        let [keyword, value, dtype] = [self.keyword, self.text, self.dtype].map(|pointer| unsafe { text(pointer) });
        if let (Some(keyword), Some(value)) = (&keyword, value) {
            return Ok(call.option(keyword, value));
        }
        let dtype = dtype.unwrap_or_default();
        let Some(dtype) = DTYPES.into_iter().find(|known| known.name() == dtype) else {
            let known = DTYPES.map(DType::name).join(", ");
            return Err(Error::new(ErrorKind::Type, format!("expected tensors of {known}, got {dtype}")));
        };
        let (shape, strides) = (&self.shape[..self.rank], &self.strides[..self.rank]);
        // SAFETY: the loader vouches for the memory.
        let tensor = unsafe { TensorView::from_raw(self.address, dtype, shape, strides, stream) }?;
        Ok(match keyword {
            Some(keyword) => call.named_input(&keyword, tensor),
            None => call.input(tensor),
        })
    }
}

impl Request {
    unsafe fn run(&self, operation: fn(&mut Plan) -> Result<()>) -> Result<()> {
        let mut allocate = |layout: &View, is_output| {
            let (dtype, shape, mut address) = (terminated(layout.dtype.name()), layout.shape(), 0);
            // SAFETY: the pointers are to locals.
            let is_there =
                unsafe { (self.allocate)(dtype.as_ptr(), shape.len(), shape.as_ptr(), is_output, &mut address) };
            ensure!(is_there, OutOfMemory, "a {} tensor of shape {shape:?} could not be allocated", layout.dtype);
            Ok(address)
        };
        // SAFETY: the caller vouches for the stream, the arguments and the kernels.
        unsafe {
            let stream =
                usize::try_from(self.gpu).map_or(Device::Cpu.into(), |gpu| Stream::from_cuda(gpu, self.stream));
            let mut call = Call::new(operation).seed(self.seed);
            for at in 0..self.count {
                call = (*self.arguments.add(at)).added_to(call, stream)?;
            }
            call.run(&mut allocate)
        }
    }

    /// # Safety
    /// The request must describe live memory, and the kernels be fit for [`Call::launch`].
    pub unsafe fn serve(&self, operation: fn(&mut Plan) -> Result<()>) {
        // SAFETY: the caller vouches for both.
        let outcome = catch_unwind(AssertUnwindSafe(|| unsafe { self.run(operation) })).unwrap_or_else(|panic| {
            Err(Error::new(ErrorKind::Device, format!("the operation panicked: {}", panic_text(&*panic))))
        });
        if let Err(error) = outcome {
            let [kind, message] = [format!("{:?}", error.kind()), error.to_string()].map(|text| terminated(&text));
            // SAFETY: both outlive the call.
            unsafe { (self.fail)(kind.as_ptr(), message.as_ptr()) }
        }
    }
}
