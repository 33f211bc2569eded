//! Typed access to the keys of one `[[workload]]` table.

use serde_json::{Map, Value};
use undivided::{DType, Error, Result};

use crate::error::invalid;

/// Every size fits an i32, as lengths on a GPU do.
const LARGEST_SIZE: u64 = i32::MAX as u64;

/// The names of the float types: torch's, and the short ones.
const TYPES: [(&str, DType); 11] = [
    ("bfloat16", DType::Bf16),
    ("float16", DType::F16),
    ("float32", DType::F32),
    ("bf16", DType::Bf16),
    ("f16", DType::F16),
    ("fp16", DType::F16),
    ("half", DType::F16),
    ("f32", DType::F32),
    ("fp32", DType::F32),
    ("float", DType::F32),
    ("single", DType::F32),
];

/// In any letter case, with or without `torch.`.
pub fn float_type(name: &str) -> Result<DType, &'static str> {
    let name = name.trim().to_ascii_lowercase();
    let found = TYPES.iter().find(|(known, _)| *known == name.trim_start_matches("torch."));
    found.map(|&(_, dtype)| dtype).ok_or("expected float16, bfloat16 or float32")
}

/// Each getter returns `None` for an absent key.
pub struct Fields {
    values: Map<String, Value>,
    asked: Vec<&'static str>,
}

fn integer(value: &Value, min: u64) -> Option<usize> {
    value.as_u64().filter(|number| (min..=LARGEST_SIZE).contains(number)).map(|number| number as usize)
}

impl Fields {
    pub fn new(values: Map<String, Value>) -> Self {
        Self { values, asked: Vec::new() }
    }

    /// `expected` describes the values that `read` accepts, for the error message.
    pub fn get<T>(
        &mut self,
        key: &'static str,
        expected: &str,
        read: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        self.asked.push(key);
        let Some(value) = self.values.get(key) else { return Ok(None) };
        read(value).map(Some).ok_or_else(|| invalid(format!("expected {key} to be {expected}, got {value}")))
    }

    /// A positive integer.
    pub fn size(&mut self, key: &'static str) -> Result<Option<usize>> {
        self.get(key, &format!("an integer from 1 to {LARGEST_SIZE}"), |value| integer(value, 1))
    }

    pub fn required_size(&mut self, key: &'static str) -> Result<usize> {
        self.size(key)?.ok_or_else(|| self.missing(key))
    }

    /// A non-negative integer.
    pub fn count(&mut self, key: &'static str) -> Result<Option<usize>> {
        self.get(key, &format!("an integer from 0 to {LARGEST_SIZE}"), |value| integer(value, 0))
    }

    /// A non-empty list of positive integers.
    pub fn sizes(&mut self, key: &'static str) -> Result<Option<Vec<usize>>> {
        self.get(key, &format!("a list of integers from 1 to {LARGEST_SIZE}"), |value| {
            value.as_array().filter(|list| !list.is_empty())?.iter().map(|value| integer(value, 1)).collect()
        })
    }

    /// False if it is left out.
    pub fn flag(&mut self, key: &'static str) -> Result<bool> {
        Ok(self.get(key, "true or false", Value::as_bool)?.unwrap_or(false))
    }

    /// One of some names, in any letter case.
    pub fn choice<T: Copy>(&mut self, key: &'static str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let names: Vec<_> = choices.iter().map(|(name, _)| format!("{name:?}")).collect();
        self.get(key, &names.join(" or "), |value| {
            let text = value.as_str()?.trim();
            choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|&(_, choice)| choice)
        })
    }

    pub fn dtype(&mut self) -> Result<Option<DType>> {
        self.get("dtype", r#""bfloat16" or "float16" or "float32""#, |value| float_type(value.as_str()?).ok())
    }

    /// Whether `pass` is `backward`.
    pub fn backward(&mut self) -> Result<bool> {
        Ok(self.choice("pass", &[("forward", false), ("backward", true)])?.unwrap_or(false))
    }

    pub fn missing(&self, key: &str) -> Error {
        let given: Vec<_> = self.values.keys().map(String::as_str).collect();
        invalid(format!("expected the key {key}, got only {}", given.join(", ")))
    }

    /// Fails on a key that no getter has read.
    pub fn finish(self) -> Result<()> {
        let Some(key) = self.values.keys().find(|key| !self.asked.contains(&key.as_str())) else { return Ok(()) };
        Err(invalid(format!("unknown key {key}; expected one of {}", self.asked.join(", "))))
    }
}
