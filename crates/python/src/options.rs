//! Attention's options, which come from Python in a dict. `_native.pyi` lists their names and types.
//!
//! An option that is left out is off. Types are checked here, and ranges with the problem.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use undivided::Layout;
use undivided::raw::{
    BlockLists, BlockMask, Cache, Call, Causal, Functions, KeyRange, Number, Offsets, QueryPositions, Rotary, Seed,
    View,
};

use crate::error::Outcome;
use crate::operands::{Operands, Tensor};

/// `_native.Options`.
pub fn read<'py>(options: &Bound<'py, PyDict>, operands: &mut Operands<'_, 'py>, call: &mut Call) -> Outcome<()> {
    let (mut key_start, mut key_end, mut cu_seqlens_q, mut cu_seqlens_k) = (None, None, None, None);
    for (name, value) in options {
        match name_of(&name)? {
            "layout" => call.layout = layout(&value)?,
            "diagonal" => call.diagonal = optional(&value, |value| integer("diagonal", value))?,
            "bias" => call.bias = operands.optional("bias", &value)?,
            "mask" => call.mask = operands.optional("mask", &value)?,
            "mask_bits" => call.prepared_mask = operands.optional("mask", &value)?,
            "key_start" => key_start = operands.optional("key_range's start", &value)?,
            "key_end" => key_end = operands.optional("key_range's end", &value)?,
            "cu_seqlens_q" => cu_seqlens_q = operands.optional("cu_seqlens_q", &value)?,
            "cu_seqlens_k" => cu_seqlens_k = operands.optional("cu_seqlens_k", &value)?,
            "block_mask" => call.block_mask = Some(block_mask(&value, operands)?),
            "precision" => call.allows_8_bits = allows_8_bits(&value)?,
            "dropout" => call.dropout = number("dropout", &value)?,
            "seed" => call.seed = optional(&value, seed)?.or(call.seed),
            "stored_seed" => call.seed = operands.optional("seed", &value)?.map(Seed::Stored).or(call.seed),
            name => read_shared(name, &value, operands, call)?,
        }
    }
    call.key_range = both("key_range's start and end", key_start, key_end)?.map(|(start, end)| KeyRange { start, end });
    call.offsets = both("cu_seqlens_q and cu_seqlens_k", cu_seqlens_q, cu_seqlens_k)?
        .map(|(queries, keys)| Offsets { queries, keys });
    Ok(())
}

/// `_native.CacheOptions`.
pub fn read_cached<'py>(
    options: &Bound<'py, PyDict>,
    operands: &mut Operands<'_, 'py>,
    call: &mut Call,
    cache: &mut Cache,
) -> Outcome<()> {
    let (mut cos, mut sin, mut interleaved, mut queries) = (None, None, false, QueryPositions::Own);
    for (name, value) in options {
        match name_of(&name)? {
            "pages" => cache.pages = operands.optional("pages", &value)?,
            "rows" => cache.rows = operands.optional("rows", &value)?,
            "starts" => cache.starts = operands.optional("starts", &value)?,
            "new_k" => cache.new_k = operands.apart_from(&[call.k, call.v], "new_k", &value)?,
            "new_v" => cache.new_v = operands.apart_from(&[call.k, call.v], "new_v", &value)?,
            "k_scale" => cache.scales.k = operands.optional("k_scale", &value)?,
            "v_scale" => cache.scales.v = operands.optional("v_scale", &value)?,
            "cu_seqlens_q" => cache.query_offsets = operands.optional("cu_seqlens_q", &value)?,
            "tree_mask" => cache.tree_mask = operands.optional("tree_mask", &value)?,
            "cos" => cos = operands.optional("rotary's cos", &value)?,
            "sin" => sin = operands.optional("rotary's sin", &value)?,
            "interleaved" => interleaved = value.is_truthy()?,
            "query_positions" => queries = query_positions(&value)?,
            "batch_invariant" => cache.batch_invariant = value.is_truthy()?,
            name => read_shared(name, &value, operands, call)?,
        }
    }
    cache.rotary = both("rotary's cos and sin", cos, sin)?.map(|(cos, sin)| Rotary { cos, sin, interleaved, queries });
    Ok(())
}

/// An option of every kind of attention.
fn read_shared<'py>(name: &str, value: &Tensor<'py>, operands: &mut Operands<'_, 'py>, call: &mut Call) -> Outcome<()> {
    match name {
        "scale" => call.scale = optional(value, |value| number(name, value))?,
        "causal" => call.causal = causal(value)?,
        "window" => call.window = optional(value, window)?.unwrap_or(call.window),
        "softcap" => call.softcap = optional(value, |value| number(name, value))?,
        "alibi" => call.alibi = operands.optional(name, value)?,
        "sinks" => call.sinks = operands.optional(name, value)?,
        "functions" => call.functions = Some(functions(value, operands)?),
        _ => return Err(PyTypeError::new_err(format!("expected an option of this operation, got {name:?}")).into()),
    }
    Ok(())
}

/// `_native.Functions`.
fn functions<'py>(value: &Tensor<'py>, operands: &mut Operands<'_, 'py>) -> Outcome<Functions> {
    let (graph, numbers, tensors, learned): (String, Vec<Tensor>, Vec<Tensor>, u32) = value.extract()?;
    let number = |value: &Tensor| match value.is_instance_of::<PyFloat>() {
        true => value.extract().map(Number::Float),
        false => integer("a function's number", value).map(Number::Integer),
    };
    let numbers = numbers.iter().map(number).collect::<PyResult<Vec<_>>>()?;
    let tensors = tensors.iter().map(|it| operands.input("a captured tensor", it)).collect::<Outcome<Vec<_>>>()?;
    let mut functions = Functions::from_text(&graph, &numbers, &tensors)?;
    functions.learned = learned;
    Ok(functions)
}

/// `_native.BlockMask`.
fn block_mask<'py>(value: &Tensor<'py>, operands: &mut Operands<'_, 'py>) -> Outcome<BlockMask> {
    let (size, lists): ([usize; 2], [Tensor; 6]) = value.extract()?;
    let [counts, indices, full_counts, full_indices, of_partial, of_full] = lists;
    let partial = BlockLists {
        counts: operands.input("kv_num_blocks", &counts)?,
        indices: operands.input("kv_indices", &indices)?,
    };
    let mut optional = |name, value| operands.optional(name, value);
    let full = [optional("full_kv_num_blocks", &full_counts)?, optional("full_kv_indices", &full_indices)?];
    let full = both("full_kv_num_blocks and full_kv_indices", full[0], full[1])?;
    let column_counts = [optional("q_num_blocks", &of_partial)?, optional("full_q_num_blocks", &of_full)?];
    Ok(BlockMask { size, partial, full: full.map(|(counts, indices)| BlockLists { counts, indices }), column_counts })
}

pub fn layout(value: &Bound<PyAny>) -> PyResult<Layout> {
    match text(value) {
        Some("bshd") => Ok(Layout::Bshd),
        Some("bhsd") => Ok(Layout::Bhsd),
        _ => Err(PyValueError::new_err(expected("layout", r#""bshd" or "bhsd""#, value))),
    }
}

fn causal(value: &Bound<PyAny>) -> PyResult<Causal> {
    let wanted = r#"True, False, "top_left" or "bottom_right""#;
    match text(value) {
        Some("top_left") => Ok(Causal::TopLeft),
        Some("bottom_right") => Ok(Causal::BottomRight),
        _ => match value.extract() {
            Ok(true) => Ok(Causal::BottomRight),
            Ok(false) => Ok(Causal::No),
            Err(_) => Err(PyValueError::new_err(expected("causal", wanted, value))),
        },
    }
}

fn allows_8_bits(value: &Bound<PyAny>) -> PyResult<bool> {
    match text(value) {
        Some("fp8") => Ok(true),
        None if value.is_none() => Ok(false),
        _ => Err(PyValueError::new_err(expected("precision", r#"None or "fp8""#, value))),
    }
}

fn query_positions(value: &Bound<PyAny>) -> PyResult<QueryPositions> {
    match text(value) {
        Some("own") => Ok(QueryPositions::Own),
        Some("rising") => Ok(QueryPositions::Rising),
        Some("fixed") => Ok(QueryPositions::Fixed),
        _ => Err(PyValueError::new_err(expected("query_positions", r#""own", "rising" or "fixed""#, value))),
    }
}

fn window(value: &Bound<PyAny>) -> PyResult<[i64; 2]> {
    let is_pair = (value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyList>()) && value.len()? == 2;
    if !is_pair {
        return Err(PyTypeError::new_err(expected("window", "a pair (left, right)", value)));
    }
    let side = |index: usize, name| optional(&value.get_item(index)?, |side| integer(name, side));
    Ok([side(0, "window's left")?.unwrap_or(-1), side(1, "window's right")?.unwrap_or(-1)])
}

fn seed(value: &Bound<PyAny>) -> PyResult<Seed> {
    value.extract().or_else(|_| integer("seed", value).map(i64::cast_unsigned)).map(Seed::Value)
}

pub fn both(names: &str, first: Option<View>, second: Option<View>) -> PyResult<Option<(View, View)>> {
    if first.is_some() != second.is_some() {
        return Err(PyTypeError::new_err(format!("expected both {names}, got None for one")));
    }
    Ok(first.zip(second))
}

fn expected(name: &str, wanted: &str, value: &Bound<PyAny>) -> String {
    format!("expected {name} to be {wanted}, got {value:?}")
}

fn name_of<'a>(key: &'a Bound<PyAny>) -> PyResult<&'a str> {
    key.cast::<PyString>()?.to_str()
}

fn text<'a>(value: &'a Bound<PyAny>) -> Option<&'a str> {
    value.cast::<PyString>().ok()?.to_str().ok()
}

fn optional<T>(value: &Bound<PyAny>, read: impl FnOnce(&Bound<PyAny>) -> PyResult<T>) -> PyResult<Option<T>> {
    (!value.is_none()).then(|| read(value)).transpose()
}

/// A tensor would convert to a number too, but only by waiting for its device and dropping its gradient.
fn is_tensor(value: &Bound<PyAny>) -> bool {
    let is_plain = value.is_exact_instance_of::<PyFloat>() || value.is_exact_instance_of::<PyInt>();
    !is_plain && value.hasattr(intern!(value.py(), "requires_grad")).unwrap_or(true)
}

pub fn number(name: &str, value: &Bound<PyAny>) -> PyResult<f64> {
    let read = if is_tensor(value) { None } else { value.extract().ok() };
    read.ok_or_else(|| PyTypeError::new_err(expected(name, "a float", value)))
}

fn integer(name: &str, value: &Bound<PyAny>) -> PyResult<i64> {
    let read = if is_tensor(value) { None } else { value.extract().ok() };
    read.ok_or_else(|| PyTypeError::new_err(expected(name, "an int of at most 64 bits", value)))
}
