//! candle's storage as the kernels' views.

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, Error, Layout, Result, Shape, Storage, Tensor, bail};
use undivided::internal::runtime::StreamScratch;
use undivided::raw::{Caller, Scratch, View, clear_if_warming_up};
use undivided::{DType, Device, Element, Stream, bf16, f16};
use undivided_core::allocation::reserve;

pub fn ensure_on_cpu(name: &str, tensor: &Tensor) -> Result<()> {
    if !tensor.device().is_cpu() {
        let device = tensor.device().location();
        bail!("expected {name} on the CPU, got {device:?}; on CUDA, use candle-flash-attn");
    }
    Ok(())
}

fn start_of<T: Element>(elements: &[T]) -> (u64, DType, usize) {
    (elements.as_ptr().expose_provenance() as u64, T::DTYPE, elements.len())
}

/// All of `elements`, to be read while they are borrowed.
pub fn view_of_slice<T: Element>(name: &str, elements: &[T], shape: &[usize]) -> Result<View> {
    debug_assert_eq!(elements.len(), shape.iter().product::<usize>());
    View::contiguous(name, start_of(elements).0, T::DTYPE, shape).map_err(Error::wrap)
}

/// The floats of the argument `name`, to be read while `storage` is borrowed.
pub fn view_of_floats(name: &str, storage: &CpuStorage, layout: &Layout) -> Result<View> {
    let (start, dtype, stored) = match storage {
        CpuStorage::F16(elements) => start_of(elements),
        CpuStorage::BF16(elements) => start_of(elements),
        CpuStorage::F32(elements) => start_of(elements),
        other => bail!("expected {name} to be f16, bf16 or f32, got {}", other.dtype().as_str()),
    };
    let strides: Vec<_> = layout.stride().iter().map(|&stride| stride as isize).collect();
    let address = start.wrapping_add(layout.start_offset().wrapping_mul(dtype.bytes()) as u64);
    let view = View::new(name, address, dtype, layout.dims(), &strides).map_err(Error::wrap)?;
    // Safe code can pair any storage with any shape.
    let reaches = layout.dims().iter().zip(layout.stride()).map(|(extent, stride)| extent.saturating_sub(1) * stride);
    if view.elements() > 0 && reaches.fold(layout.start_offset(), usize::saturating_add) >= stored {
        bail!("expected {name} within the {stored} elements of its storage, got {layout:?}");
    }
    Ok(view)
}

/// Like [`view_of_floats`], for a tensor's locked storage.
pub fn view_of_locked(name: &str, storage: &Storage, layout: &Layout) -> Result<View> {
    match storage {
        Storage::Cpu(storage) => view_of_floats(name, storage, layout),
        _ => bail!("expected {name} on the CPU, got another device"),
    }
}

/// Zeros, or an error if the host has no room for them.
pub fn zeros<T: Element>(count: usize) -> Result<Vec<T>> {
    let mut elements = reserve(count).map_err(Error::wrap)?;
    elements.resize(count, T::default());
    Ok(elements)
}

/// A new contiguous tensor for a kernel to write.
pub struct Output {
    /// Empty until it is finished, with room for the view's elements.
    storage: CpuStorage,
    view: View,
}

/// The caller of the front end. Its results are contiguous, as candle's operations must give them.
pub struct Host;

impl Caller for Host {
    type Place = ();
    type Tensor = Output;
    type Error = undivided::Error;

    fn place(&mut self, (): (), layout: &View) -> undivided::Result<(Output, View)> {
        fn new<T: Element>(shape: &[usize], stored: fn(Vec<T>) -> CpuStorage) -> undivided::Result<(Output, View)> {
            let unplaced = View::contiguous("the result", 0, T::DTYPE, shape)?;
            let mut elements = reserve::<T>(unplaced.elements())?;
            let view = unplaced.at(elements.as_mut_ptr().expose_provenance() as u64);
            // SAFETY: the view is dense, and `elements` has room for it.
            unsafe { clear_if_warming_up::<undivided::Error>(&view, || Ok(Device::Cpu.into())) }?;
            Ok((Output { storage: stored(elements), view }, view))
        }
        match layout.dtype {
            DType::F16 => new::<f16>(layout.shape(), CpuStorage::F16),
            DType::Bf16 => new::<bf16>(layout.shape(), CpuStorage::BF16),
            _ => new::<f32>(layout.shape(), CpuStorage::F32),
        }
    }

    fn launch(
        &mut self,
        work: impl FnOnce(Stream, &mut dyn Scratch) -> undivided::Result<()>,
    ) -> undivided::Result<()> {
        work(Device::Cpu.into(), &mut StreamScratch::default())
    }
}

impl Output {
    /// It is valid as long as `self`.
    pub fn view(&self) -> View {
        self.view
    }

    /// # Safety
    /// Every element must have been written.
    pub unsafe fn into_parts(mut self) -> (CpuStorage, Shape) {
        let count = self.view.elements();
        // SAFETY: there is room for as many, and the caller vouches for their values.
        unsafe {
            match &mut self.storage {
                CpuStorage::F16(elements) => elements.set_len(count),
                CpuStorage::BF16(elements) => elements.set_len(count),
                CpuStorage::F32(elements) => elements.set_len(count),
                _ => unreachable!("an output is of floats"),
            }
        }
        (self.storage, self.view.shape().into())
    }

    /// # Safety
    /// As for [`into_parts`](Self::into_parts).
    pub unsafe fn into_tensor(self) -> Tensor {
        // SAFETY: the caller vouches for the elements.
        let (storage, shape) = unsafe { self.into_parts() };
        Tensor::from_storage(Storage::Cpu(storage), shape, candle_core::op::BackpropOp::none(), false)
    }
}
