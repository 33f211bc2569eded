//! Tensors that own their memory.

use std::{ptr, slice};

use undivided_core::allocation::reserve;
use undivided_core::{View, ensure};

use crate::raw::clear_if_warming_up;
use crate::storage::{Storage, clear};
use crate::{DType, Device, Element, Result, Stream, TensorView, TensorViewMut};

/// A tensor of up to four axes that owns its memory, on the CPU or a GPU.
///
/// Its elements have no gaps between them, but the axes of a result lie in memory in the order of its input's.
/// On a GPU it is allocated and freed in the order of its [`Stream`], without waiting.
#[derive(Debug)]
pub struct Tensor {
    view: View,
    stream: Stream,
    _storage: Storage,
}

impl Tensor {
    /// A copy of `elements`, whose last axis runs fastest, on a [`Device`] or a [`Stream`].
    pub fn from_slice<T: Element>(elements: &[T], shape: &[usize], stream: impl Into<Stream>) -> Result<Self> {
        let tensor = Self::unwritten(&TensorView::from_slice(elements, shape)?.view, stream.into())?;
        // SAFETY: elements have no padding, and the tensor has room for just these bytes.
        unsafe {
            let bytes = slice::from_raw_parts(elements.as_ptr().cast::<u8>(), size_of_val(elements));
            match tensor.stream.on_gpu()? {
                Some(stream) => stream.upload(tensor.address(), bytes)?,
                None => tensor.on_host::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()),
            }
        }
        Ok(tensor)
    }

    /// A tensor of zeros on a [`Device`] or a [`Stream`].
    pub fn zeros(dtype: DType, shape: &[usize], stream: impl Into<Stream>) -> Result<Self> {
        let tensor = Self::unwritten(&View::contiguous("the tensor", 0, dtype, shape)?, stream.into())?;
        // SAFETY: the tensor is dense and new.
        unsafe { clear(&tensor.view, tensor.stream) }.map(|()| tensor)
    }

    /// `layout` must be dense, and no caller may see the tensor before all of it is written.
    pub(crate) fn unwritten(layout: &View, stream: Stream) -> Result<Self> {
        let storage = Storage::new(layout.dense_bytes(), stream)?;
        let view = layout.at(storage.address());
        // SAFETY: the tensor is dense and new.
        unsafe { clear_if_warming_up(&view, || Ok(stream)) }.map(|()| Self { view, stream, _storage: storage })
    }

    fn on_host<T>(&self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.address() as usize)
    }

    /// The elements on the host, with the last axis running fastest. It waits for the tensor's stream.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let (dtype, count) = (self.dtype(), self.view.elements());
        ensure!(T::DTYPE == dtype, Type, "expected to read the tensor as {dtype}, got {}", T::DTYPE);
        let Some(stream) = self.stream.on_gpu()? else {
            // SAFETY: the tensor is dense, aligned and written, and holds `T`.
            return in_index_order(unsafe { slice::from_raw_parts(self.on_host(), count) }, &self.view);
        };
        let mut stored = reserve::<T>(count)?;
        stored.resize(count, T::default());
        // SAFETY: as above, so its bytes are valid elements.
        unsafe {
            let bytes = slice::from_raw_parts_mut(stored.as_mut_ptr().cast(), self.view.dense_bytes());
            stream.download(self.address(), bytes)?;
        }
        in_index_order(&stored, &self.view)
    }

    /// All of it, borrowed. Operations take `&Tensor` as it is.
    pub fn view(&self) -> TensorView<'_> {
        TensorView::of(self.view, self.stream)
    }

    /// All of it, for an operation to write.
    pub fn view_mut(&mut self) -> TensorViewMut<'_> {
        TensorViewMut(self.view())
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        self.view.shape()
    }

    /// The step of each axis, in elements.
    pub fn strides(&self) -> &[isize] {
        self.view.strides()
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.view.dtype
    }

    /// The device that it is on.
    pub fn device(&self) -> Device {
        self.stream.device()
    }

    /// The stream that orders its uses.
    pub fn stream(&self) -> Stream {
        self.stream
    }

    /// Where its first element is on its device, to hand it to other code on its stream.
    pub fn address(&self) -> u64 {
        self.view.address
    }
}

/// The elements that the dense `layout` keeps in `stored`.
fn in_index_order<T: Copy>(stored: &[T], layout: &View) -> Result<Vec<T>> {
    let (mut elements, layout) = (reserve(stored.len())?, layout.broadcastable::<4>());
    let (shape, stride) = (layout.shape(), |axis: usize| layout.strides()[axis] as usize);
    for row in 0..stored.len() / shape[3].max(1) {
        let (outer, third) = (row / shape[2], row % shape[2]);
        let start = outer / shape[1] * stride(0) + outer % shape[1] * stride(1) + third * stride(2);
        elements.extend((0..shape[3]).map(|column| stored[start + column * stride(3)]));
    }
    Ok(elements)
}
