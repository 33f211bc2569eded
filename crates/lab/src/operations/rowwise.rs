//! Softmax and add as the lab's operations. They have only a forward pass here.

use std::rc::Rc;

use serde_json::{Value, json};
use undivided::{DType, Device, Result, raw};
use undivided_core::View;
use undivided_core::rowwise::{Algorithm, Pass, Softmax};
use undivided_reference::judge_rows;

use crate::device::BenchDevice;
use crate::fields::Fields;
use crate::inputs::{Distribution, Input, Inputs};
use crate::operation::{Call, Check, Kind, Operation, Override, Rate, Suite, Work, Workload};

pub const SOFTMAX: Kind = Kind {
    name: "softmax",
    suites: &[Suite { name: "softmax", about: "short, long and few rows, and a sum of two tensors", make: suite }],
    read: read_softmax,
};
pub const ADD: Kind = Kind { name: "add", suites: &[], read: read_add };

const ALGORITHMS: [(&str, Algorithm); 2] = [("row", Algorithm::Row), ("online", Algorithm::Online)];

#[derive(Clone, Copy, Debug)]
pub enum Function {
    Softmax { log: bool, algorithm: Option<Algorithm> },
    Add,
}

#[derive(Clone, Copy, Debug)]
pub struct Rowwise {
    pub function: Function,
    pub dtype: DType,
    pub rows: usize,
    pub columns: usize,
}

impl Rowwise {
    pub fn softmax(dtype: DType, [rows, columns]: [usize; 2], algorithm: Option<Algorithm>) -> Self {
        Self { function: Function::Softmax { log: false, algorithm }, dtype, rows, columns }
    }

    pub fn add(dtype: DType, elements: usize) -> Self {
        Self { function: Function::Add, dtype, rows: 1, columns: elements }
    }

    fn names(&self) -> &'static [&'static str] {
        if matches!(self.function, Function::Add) { &["x", "y"] } else { &["x"] }
    }

    /// The layout of each input and of the result.
    fn layout(&self) -> Result<View> {
        View::contiguous("x", 0, self.dtype, &[self.rows, self.columns])
    }

    fn operands(&self, inputs: &Inputs, set: usize) -> Result<Vec<View>> {
        self.names().iter().map(|name| inputs.view(name, set)).collect()
    }

    fn checked(&self, operands: &[View], out: &View) -> Result<Pass> {
        match self.function {
            Function::Softmax { log, algorithm } => {
                Pass::softmax(Softmax { dim: -1, log, algorithm }, &operands[0], out)
            }
            Function::Add => Pass::add(&operands[0], &operands[1], out),
        }
    }
}

fn name_of(algorithm: Option<Algorithm>) -> Option<&'static str> {
    ALGORITHMS.into_iter().find(|&(_, known)| Some(known) == algorithm).map(|(name, _)| name)
}

impl Operation for Rowwise {
    fn kind(&self) -> &'static str {
        if matches!(self.function, Function::Add) { ADD.name } else { SOFTMAX.name }
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn describe(&self) -> String {
        let Self { dtype, rows, columns, .. } = self;
        let Function::Softmax { log, algorithm } = self.function else { return format!("add {dtype} ({columns})") };
        let algorithm = name_of(algorithm).map(|name| format!(" {name}")).unwrap_or_default();
        format!("{}softmax {dtype} ({rows}, {columns}){algorithm}", if log { "log_" } else { "" })
    }

    fn fields(&self) -> Value {
        let Function::Softmax { log, algorithm } = self.function else { return json!({"elements": self.columns}) };
        json!({"rows": self.rows, "columns": self.columns, "log": log, "algorithm": name_of(algorithm)})
    }

    fn work(&self) -> Result<Work> {
        let bytes = (self.names().len() + 1) * self.layout()?.dense_bytes();
        Ok(Work { flops: 0, bytes: bytes as u64, rate: Rate::Bytes })
    }

    fn inputs(&self) -> Result<Vec<Input>> {
        let layout = self.layout()?;
        Ok(self.names().iter().map(|name| Input::random(name, layout, Distribution::Normal)).collect())
    }

    fn results(&self) -> Result<Vec<View>> {
        Ok(vec![self.layout()?])
    }

    fn prepare<'a>(&'a self, _mode: &str, _: &'a BenchDevice, inputs: &Inputs) -> Result<Call<'a>> {
        let sets = inputs.each_set(|set| self.operands(inputs, set))?;
        // SAFETY: the contract of `Call`.
        Ok(Box::new(move |caller, set, results| unsafe {
            match self.function {
                Function::Softmax { log, algorithm } => {
                    raw::softmax(caller, Softmax { dim: -1, log, algorithm }, &sets[set][0], results[0])
                }
                Function::Add => raw::add(caller, &sets[set][0], &sets[set][1], results[0]),
            }
        }))
    }

    fn check(&self, inputs: &Inputs) -> Result<Check> {
        let (own, operands, coverage) = (*self, self.operands(inputs, 0)?, inputs.coverage());
        Ok(Box::new(move |results, memory| {
            Ok(vec![judge_rows(&own.checked(&operands, &results[0])?, memory, coverage)?])
        }))
    }

    fn changed(&self, change: Override) -> Result<Option<Rc<dyn Operation>>> {
        Ok(match change {
            Override::Type(dtype) if dtype != self.dtype => Some(Rc::new(Self { dtype, ..*self })),
            _ => None,
        })
    }

    fn halved(&self) -> Option<Rc<dyn Operation>> {
        let Self { rows, columns, .. } = *self;
        Some(Rc::new(if rows > 1 { Self { rows: rows / 2, ..*self } } else { Self { columns: columns / 2, ..*self } }))
    }
}

fn read_softmax(fields: &mut Fields) -> Result<Rc<dyn Operation>> {
    Ok(Rc::new(Rowwise {
        rows: fields.required_size("rows")?,
        columns: fields.required_size("columns")?,
        dtype: fields.dtype()?.unwrap_or(DType::Bf16),
        function: Function::Softmax { log: fields.flag("log")?, algorithm: fields.choice("algorithm", &ALGORITHMS)? },
    }))
}

fn read_add(fields: &mut Fields) -> Result<Rc<dyn Operation>> {
    Ok(Rc::new(Rowwise::add(fields.dtype()?.unwrap_or(DType::Bf16), fields.required_size("elements")?)))
}

fn suite(device: Device) -> Vec<Workload> {
    let fewer = if device == Device::Cpu { 16 } else { 1 };
    let shapes = [[65536 / fewer, 1024], [16384 / fewer, 4096], [1024 / fewer, 131_072], [8, 131_072]];
    let mut workloads = Vec::new();
    for dtype in [DType::F32, DType::Bf16] {
        let named = |shape @ [rows, columns]: [usize; 2]| {
            Workload::new(format!("softmax_{rows}x{columns}_{dtype}"), Rowwise::softmax(dtype, shape, None))
        };
        workloads.extend(shapes.map(named));
    }
    let elements = (1 << 26) / fewer;
    let add = |dtype| Workload::new(format!("add_{elements}_{dtype}"), Rowwise::add(dtype, elements));
    workloads.into_iter().chain([DType::F32, DType::Bf16].map(add)).collect()
}
