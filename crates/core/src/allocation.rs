//! Host memory whose size a caller decides, so that too little of it is an error.

use crate::{Error, ErrorKind, Result};

/// An empty vector with room for `length` elements.
pub fn reserve<T>(length: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(length).map_err(|_| {
        let bytes = length.saturating_mul(size_of::<T>());
        Error::new(ErrorKind::OutOfMemory, format!("out of host memory: could not allocate {bytes} bytes"))
    })?;
    Ok(vector)
}

/// `element` of each index below `length`.
pub fn list<T>(length: usize, mut element: impl FnMut(usize) -> Result<T>) -> Result<Vec<T>> {
    let mut vector = reserve(length)?;
    for index in 0..length {
        vector.push(element(index)?);
    }
    Ok(vector)
}
