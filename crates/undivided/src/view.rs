//! Tensors that borrow their memory.

use std::marker::PhantomData;

use undivided_core::{View, ensure};

use crate::{DType, Device, Element, Result, Stream, Tensor};

const NAME: &str = "the view";

/// A borrowed tensor of up to four axes, with any strides: of a [`Tensor`], a host slice or a caller's GPU memory.
///
/// ```
/// # use undivided::TensorView;
/// // q, k and v side by side in one projection: (batch, sequence, 3 × heads, dim).
/// let projection = vec![0f32; 2 * 10 * 12 * 64];
/// let k = TensorView::from_slice(&projection, &[2, 10, 12, 64])?.narrow(2, 4, 4)?;
/// assert_eq!(k.shape(), [2, 10, 4, 64]);
/// # Ok::<(), undivided::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct TensorView<'a> {
    pub(crate) view: View,
    pub(crate) stream: Stream,
    memory: PhantomData<&'a [u8]>,
}

impl<'a> TensorView<'a> {
    /// The memory behind `view` must be there for `'a`.
    pub(crate) fn of(view: View, stream: Stream) -> Self {
        Self { view, stream, memory: PhantomData }
    }

    /// All of `elements`, with the last axis running fastest.
    pub fn from_slice<T: Element>(elements: &'a [T], shape: &[usize]) -> Result<Self> {
        Self::on_host(elements, shape)
    }

    fn on_host<T: Element>(elements: *const [T], shape: &[usize]) -> Result<Self> {
        let view = View::contiguous(NAME, elements.expose_provenance() as u64, T::DTYPE, shape)?;
        let (given, needed) = (elements.len(), view.elements());
        ensure!(given == needed, Value, "expected a slice of {needed} elements for shape {shape:?}, got {given}");
        Ok(Self::of(view, Device::Cpu.into()))
    }

    /// Part of `elements`, in which index zero is at `offset`. Strides count elements, and may be zero or negative.
    pub fn from_strided_slice<T: Element>(
        elements: &'a [T],
        offset: usize,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        let address = elements.as_ptr().wrapping_add(offset).expose_provenance() as u64;
        let view = View::new(NAME, address, T::DTYPE, shape, strides)?;
        let reaches = || shape.iter().zip(strides).map(|(&extent, &stride)| (extent as i128 - 1) * stride as i128);
        let first = offset as i128 + reaches().map(|reach| reach.min(0)).sum::<i128>();
        let last = offset as i128 + reaches().map(|reach| reach.max(0)).sum::<i128>();
        ensure!(
            view.elements() == 0 || (first >= 0 && last < elements.len() as i128),
            Value,
            "expected a view within the slice's {} elements, got elements {first} to {last} (offset {offset}, shape \
             {shape:?}, strides {strides:?})",
            elements.len()
        );
        Ok(Self::of(view, Device::Cpu.into()))
    }

    /// A caller's memory on the device of `stream`. `address` is that of index zero, and strides count elements.
    ///
    /// # Safety
    /// Every element must lie in one allocation of that device, and stay there unchanged until the operations that
    /// are given the view have run. On a GPU that is in the order of `stream`, after they return.
    pub unsafe fn from_raw(
        address: u64,
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
        stream: impl Into<Stream>,
    ) -> Result<Self> {
        Ok(Self::of(View::new(NAME, address, dtype, shape, strides)?, stream.into()))
    }

    /// The `length` entries of `axis` from `start` on.
    pub fn narrow(self, axis: usize, start: usize, length: usize) -> Result<Self> {
        let mut shape = self.shape().to_vec();
        ensure!(
            shape.get(axis).is_some_and(|&extent| start <= extent && length <= extent - start),
            Value,
            "expected a range within shape {shape:?}, got {length} entries from {start} on axis {axis}"
        );
        shape[axis] = length;
        let mut index = vec![0; axis + 1];
        index[axis] = if length == 0 { 0 } else { start };
        let view = View::new(NAME, self.view.address_of(&index), self.dtype(), &shape, self.strides())?;
        Ok(Self { view, ..self })
    }

    /// The same elements with two axes swapped.
    pub fn transpose(self, first: usize, second: usize) -> Result<Self> {
        let (mut shape, mut strides) = (self.shape().to_vec(), self.strides().to_vec());
        ensure!(
            first.max(second) < shape.len(),
            Value,
            "expected two axes of shape {shape:?}, got {first} and {second}"
        );
        shape.swap(first, second);
        strides.swap(first, second);
        Ok(Self { view: View::new(NAME, self.view.address, self.dtype(), &shape, &strides)?, ..self })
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

    /// As the argument `name` of an operation whose q is on `stream`.
    pub(crate) fn beside_q(self, name: &str, stream: Stream) -> Result<View> {
        self.beside(name, "q", stream)
    }

    /// As the argument `name` of an operation whose argument `first` is on `stream`.
    pub(crate) fn beside(self, name: &str, first: &str, stream: Stream) -> Result<View> {
        self.stream.ensure_with(name, first, stream).map(|()| self.view)
    }
}

/// [`TensorView::beside_q`] for an optional argument.
pub(crate) fn optional(name: &str, tensor: Option<TensorView>, stream: Stream) -> Result<Option<View>> {
    tensor.map(|tensor| tensor.beside_q(name, stream)).transpose()
}

impl<'a> From<&'a Tensor> for TensorView<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view()
    }
}

impl<'a> From<&TensorView<'a>> for TensorView<'a> {
    fn from(view: &TensorView<'a>) -> Self {
        *view
    }
}

/// A borrowed tensor for an operation to write.
#[derive(Debug)]
pub struct TensorViewMut<'a>(pub(crate) TensorView<'a>);

impl<'a> TensorViewMut<'a> {
    /// All of `elements`, with the last axis running fastest.
    pub fn from_slice<T: Element>(elements: &'a mut [T], shape: &[usize]) -> Result<Self> {
        TensorView::on_host(std::ptr::from_mut(elements), shape).map(Self)
    }

    /// A caller's memory on the device of `stream`.
    ///
    /// # Safety
    /// As for [`TensorView::from_raw`]. The elements must also be writable, and overlap neither each other nor any
    /// other tensor of the operation.
    pub unsafe fn from_raw(
        address: u64,
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
        stream: impl Into<Stream>,
    ) -> Result<Self> {
        // SAFETY: the caller vouches for the memory.
        unsafe { TensorView::from_raw(address, dtype, shape, strides, stream) }.map(Self)
    }
}

impl<'a> From<&'a mut Tensor> for TensorViewMut<'a> {
    fn from(tensor: &'a mut Tensor) -> Self {
        tensor.view_mut()
    }
}
