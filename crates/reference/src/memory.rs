//! Host copies of a device's memory, read through the device's own views.

use std::ops::Range;

use undivided_core::{DType, Error, ErrorKind, F8E4M3, Result, View, bf16, f16};
use undivided_expr::captures::Number;

/// Bytes on the host, each run known by the address that it has on its device.
#[derive(Clone, Default)]
pub struct Memory<'a> {
    regions: Vec<(u64, &'a [u8])>,
}

impl<'a> FromIterator<(u64, &'a [u8])> for Memory<'a> {
    fn from_iter<Regions: IntoIterator<Item = (u64, &'a [u8])>>(regions: Regions) -> Self {
        Self { regions: regions.into_iter().collect() }
    }
}

impl<'a> Memory<'a> {
    /// Fails unless one region holds all of `view`.
    pub fn reader(&self, view: &View) -> Result<Reader<'a>> {
        if view.elements() == 0 {
            return Ok(Reader { view: *view, bytes: &[] });
        }
        let Range { start: first, end } = view.span();
        let region = self.regions.iter().find(|(start, bytes)| *start <= first && end <= start + bytes.len() as u64);
        let missing = || Error::new(ErrorKind::Value, format!("expected a copy of {first:#x}..{end:#x}, got none"));
        region.map(|&(start, bytes)| Reader { view: view.at(view.address - start), bytes }).ok_or_else(missing)
    }

    /// The values of an int32 view with one axis.
    pub fn integers(&self, view: &View) -> Result<Vec<i32>> {
        let reader = self.reader(view)?;
        Ok((0..view.elements()).map(|at| reader.get(&[at]) as i32).collect())
    }
}

/// One tensor's elements. Missing indices are zero.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    /// Its address counts from the start of `bytes`.
    view: View,
    bytes: &'a [u8],
}

impl Reader<'_> {
    pub fn get(&self, index: &[usize]) -> f64 {
        self.decode(self.view.address_of(index) as usize)
    }

    /// The elements along the last of four axes.
    pub fn row(&self, index: [usize; 3]) -> impl Iterator<Item = f64> {
        let start = self.view.address_of(&index) as usize;
        let step = self.view.strides()[3] * self.view.dtype.bytes() as isize;
        (0..self.view.shape()[3] as isize).map(move |at| self.decode(start.wrapping_add_signed(at * step)))
    }

    /// The element that lies `offset` elements from the first, with all of an integer's bits.
    pub(crate) fn number(&self, offset: i64) -> Number {
        let at = (self.view.address as i64 + offset * self.view.dtype.bytes() as i64) as usize;
        match self.view.dtype {
            DType::I64 => Number::Integer(i64::from_ne_bytes(self.bytes_at(at))),
            dtype if dtype.is_float() => Number::Float(self.decode(at)),
            _ => Number::Integer(self.decode(at) as i64),
        }
    }

    /// The first element of an int64 tensor, which an f64 could not hold.
    pub(crate) fn seed(&self) -> u64 {
        u64::from_ne_bytes(self.bytes_at(self.view.address as usize))
    }

    #[inline]
    fn bytes_at<const COUNT: usize>(&self, offset: usize) -> [u8; COUNT] {
        *self.bytes[offset..].first_chunk().expect("the region holds the whole view")
    }

    #[inline]
    fn decode(&self, offset: usize) -> f64 {
        match self.view.dtype {
            DType::F16 => f16::from_ne_bytes(self.bytes_at(offset)).to_f32().into(),
            DType::Bf16 => bf16::from_ne_bytes(self.bytes_at(offset)).to_f32().into(),
            DType::F32 => f32::from_ne_bytes(self.bytes_at(offset)).into(),
            DType::F8E4M3 => F8E4M3::from_bits(self.bytes[offset]).to_f64(),
            DType::I32 => i32::from_ne_bytes(self.bytes_at(offset)).into(),
            DType::I64 => i64::from_ne_bytes(self.bytes_at(offset)) as f64,
            DType::Bool | DType::U8 => self.bytes[offset].into(),
            other => unreachable!("the reference cannot read {other}"),
        }
    }
}

/// Writes `value` as the one element that `bytes` holds.
#[inline]
pub fn encode(dtype: DType, value: f64, bytes: &mut [u8]) {
    match dtype {
        DType::F16 => bytes.copy_from_slice(&f16::from_f32(value as f32).to_ne_bytes()),
        DType::Bf16 => bytes.copy_from_slice(&bf16::from_f32(value as f32).to_ne_bytes()),
        DType::F32 => bytes.copy_from_slice(&(value as f32).to_ne_bytes()),
        DType::F8E4M3 => bytes[0] = F8E4M3::from_f32(value as f32).to_bits(),
        DType::I32 => bytes.copy_from_slice(&(value as i32).to_ne_bytes()),
        DType::I64 => bytes.copy_from_slice(&(value as i64).to_ne_bytes()),
        DType::Bool | DType::U8 => bytes[0] = value as u8,
        other => unreachable!("the reference cannot write {other}"),
    }
}

/// `value` as a float type holds it.
#[inline]
pub fn rounded(dtype: DType, value: f64) -> f64 {
    match dtype {
        DType::F16 => f16::from_f32(value as f32).to_f32().into(),
        DType::Bf16 => bf16::from_f32(value as f32).to_f32().into(),
        DType::F8E4M3 => F8E4M3::from_f32(value as f32).to_f64(),
        _ => (value as f32).into(),
    }
}
