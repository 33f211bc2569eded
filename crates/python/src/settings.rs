//! The options that are no tensors, from Python's values. Their ranges are checked with the problem.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt, PyList, PyString, PyTuple};
use undivided::Layout;
use undivided_core::attention::{Call, Causal, Seed};

/// `settings` is `_native.Settings`.
pub fn apply(settings: &Bound<PyTuple>, call: &mut Call) -> PyResult<()> {
    let [layout, scale, causal, diagonal, window, softcap, dropout, seed] = items(settings)?;
    call.layout = self::layout(&layout)?;
    apply_shared([&scale, &causal, &window, &softcap], call)?;
    call.diagonal = optional(&diagonal, |diagonal| integer("diagonal", diagonal))?;
    call.dropout = number("dropout", &dropout)?;
    if !seed.is_none() {
        let bits = seed.extract::<u64>().or_else(|_| integer("seed", &seed).map(i64::cast_unsigned))?;
        call.seed = Some(Seed::Value(bits));
    }
    Ok(())
}

pub fn layout(name: &Bound<PyAny>) -> PyResult<Layout> {
    match text(name) {
        Some("bshd") => Ok(Layout::Bshd),
        Some("bhsd") => Ok(Layout::Bhsd),
        _ => Err(PyValueError::new_err(misfit("layout", name, r#""bshd" or "bhsd""#))),
    }
}

/// The settings that every kind of attention has.
pub fn apply_shared([scale, causal, window, softcap]: [&Bound<PyAny>; 4], call: &mut Call) -> PyResult<()> {
    call.causal = match text(causal) {
        Some("top_left") => Causal::TopLeft,
        Some("bottom_right") => Causal::BottomRight,
        _ => match causal.extract() {
            Ok(true) => Causal::BottomRight,
            Ok(false) => Causal::No,
            Err(_) => {
                let fits = r#"True, False, "top_left" or "bottom_right""#;
                return Err(PyValueError::new_err(misfit("causal", causal, fits)));
            }
        },
    };
    call.scale = optional(scale, |scale| number("scale", scale))?;
    call.window = optional(window, sides)?.unwrap_or(call.window);
    call.softcap = optional(softcap, |softcap| number("softcap", softcap))?;
    Ok(())
}

pub fn items<'py, const COUNT: usize>(tuple: &Bound<'py, PyTuple>) -> PyResult<[Bound<'py, PyAny>; COUNT]> {
    if tuple.len() != COUNT {
        return Err(PyTypeError::new_err(format!("a tuple of {} items came where {COUNT} fit", tuple.len())));
    }
    let mut items = tuple.iter();
    Ok(std::array::from_fn(|_| items.next().unwrap_or_else(|| tuple.py().None().into_bound(tuple.py()))))
}

fn misfit(name: &str, value: &Bound<PyAny>, fits: &str) -> String {
    format!("{name} is {value:?}; {fits} would fit")
}

fn text<'a>(value: &'a Bound<PyAny>) -> Option<&'a str> {
    value.cast::<PyString>().ok()?.to_str().ok()
}

fn optional<T>(value: &Bound<PyAny>, read: impl FnOnce(&Bound<PyAny>) -> PyResult<T>) -> PyResult<Option<T>> {
    (!value.is_none()).then(|| read(value)).transpose()
}

/// A tensor would convert too, but only by waiting for its device and dropping its gradient.
fn is_tensor(value: &Bound<PyAny>) -> bool {
    let is_plain = value.is_exact_instance_of::<PyFloat>() || value.is_exact_instance_of::<PyInt>();
    !is_plain && value.hasattr(intern!(value.py(), "requires_grad")).unwrap_or(true)
}

fn number(name: &str, value: &Bound<PyAny>) -> PyResult<f64> {
    let read = if is_tensor(value) { None } else { value.extract().ok() };
    read.ok_or_else(|| PyTypeError::new_err(misfit(name, value, "a float")))
}

fn integer(name: &str, value: &Bound<PyAny>) -> PyResult<i64> {
    let read = if is_tensor(value) { None } else { value.extract().ok() };
    read.ok_or_else(|| PyTypeError::new_err(misfit(name, value, "an int of at most 64 bits")))
}

fn sides(window: &Bound<PyAny>) -> PyResult<[i64; 2]> {
    let is_pair = (window.is_instance_of::<PyTuple>() || window.is_instance_of::<PyList>()) && window.len()? == 2;
    if !is_pair {
        return Err(PyTypeError::new_err(misfit("window", window, "a pair (left, right)")));
    }
    let side = |index: usize, name| optional(&window.get_item(index)?, |side| integer(name, side));
    Ok([side(0, "window's left")?.unwrap_or(-1), side(1, "window's right")?.unwrap_or(-1)])
}
