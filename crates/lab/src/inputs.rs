//! A workload's inputs, on the device and on the host.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;
use rayon::prelude::*;
use serde_json::{Value, json};

use undivided_core::{Result, View, ensure};
use undivided_reference::{Coverage, Memory, encode};

use crate::device::{BenchDevice, Buffers};
use crate::error::invalid;

/// Elements for each random generator. It is fixed, so that inputs don't depend on the thread count.
const CHUNK: usize = 1 << 16;
/// The seed bit that separates fresh inputs from the first ones.
const FRESH: u64 = 1 << 31;
/// Large inputs are refreshed by rotating them, each by a different prime, so that their elements pair up anew.
const FRESH_SHIFTS: [usize; 4] = [13, 29, 43, 61];
/// The reference's budget in multiply-adds for each thread, up to `CHECK_THREADS`. More threads only finish sooner.
const CHECK_BUDGET: u64 = 500_000_000;
const CHECK_THREADS: usize = 4;
/// The check on fresh inputs gets this many times less budget than the first.
const FRESH_DIVISOR: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distribution {
    Normal,
    /// Normal, times an integer from 1 to 4.
    Spiky,
    /// Between −1 and 1.
    Uniform,
}

impl Distribution {
    pub const NAMES: [(&str, Self); 3] = [("normal", Self::Normal), ("spiky", Self::Spiky), ("uniform", Self::Uniform)];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }
}

pub enum Fill {
    Random(Distribution),
    /// Called only after the memory check has passed.
    Given(Box<dyn Fn() -> Vec<u8>>),
}

/// One contiguous tensor that an operation reads.
pub struct Input {
    pub name: &'static str,
    pub layout: View,
    pub fill: Fill,
    /// Each input set has its own copy. Otherwise all share one, which may stay in cache.
    pub rotated: bool,
    /// It gets new values for the check after the timing, so no implementation may precompute anything from it.
    pub refreshed: bool,
}

impl Input {
    /// Rotated and refreshed.
    pub fn random(name: &'static str, layout: View, distribution: Distribution) -> Self {
        Self { name, layout, fill: Fill::Random(distribution), rotated: true, refreshed: true }
    }

    /// Neither rotated nor refreshed.
    pub fn given(name: &'static str, layout: View, bytes: impl Fn() -> Vec<u8> + 'static) -> Self {
        Self { name, layout, fill: Fill::Given(Box::new(bytes)), rotated: false, refreshed: false }
    }

    /// A layer's weight of (…, out, in), scaled so that normal inputs give normal results. It is rotated.
    pub fn weight(name: &'static str, layout: View, seed: u32) -> Self {
        let (seed, factor) = (u64::from(!seed) << 32, (layout.shape()[layout.shape().len() - 1] as f64).sqrt().recip());
        Self {
            rotated: true,
            ..Self::given(name, layout, move || random_bytes(&layout, Distribution::Normal, seed, factor))
        }
    }

    pub fn integers(name: &'static str, layout: View, values: Vec<i32>) -> Self {
        Self::given(name, layout, move || values.iter().flat_map(|value| value.to_ne_bytes()).collect())
    }
}

struct DeviceInput<'a> {
    input: Input,
    on_device: Buffers<'a>,
    on_host: Vec<u8>,
}

/// Input sets: copies of the inputs with equal values, which timed calls cycle through to miss the cache.
pub struct Inputs<'a> {
    device: &'a BenchDevice,
    pub sets: usize,
    seed: u64,
    /// Whether they have been refreshed.
    pub fresh: bool,
    tensors: Vec<DeviceInput<'a>>,
}

fn random_bytes(layout: &View, distribution: Distribution, seed: u64, factor: f64) -> Vec<u8> {
    let (mut bytes, size) = (vec![0; layout.dense_bytes()], layout.dtype.bytes());
    bytes.par_chunks_mut(CHUNK * size).enumerate().for_each(|(chunk, bytes)| {
        let mut random = SmallRng::seed_from_u64(seed | chunk as u64);
        for element in bytes.chunks_exact_mut(size) {
            let value: f64 = match distribution {
                Distribution::Normal => random.sample(StandardNormal),
                Distribution::Spiky => random.sample::<f64, _>(StandardNormal) * f64::from(random.random_range(1..=4)),
                Distribution::Uniform => random.random_range(-1.0..1.0),
            };
            encode(layout.dtype, value * factor, element);
        }
    });
    bytes
}

/// The offsets of packed sequences of these lengths.
pub fn cu_seqlens(lengths: &[usize]) -> Vec<i32> {
    let ends = lengths.iter().scan(0, |end, length| Some(*end + length).inspect(|&next| *end = next));
    [0].into_iter().chain(ends).map(|offset| offset as i32).collect()
}

/// Converts a flat index to one for each axis.
pub fn unravel(mut element: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for (place, &extent) in index.iter_mut().zip(shape).rev() {
        (*place, element) = (element % extent.max(1), element / extent.max(1));
    }
    index
}

impl<'a> Inputs<'a> {
    pub fn new(device: &'a BenchDevice, inputs: Vec<Input>, seed: u64, sets: usize) -> Result<Self> {
        let place = |input: Input| {
            let on_device = device.allocate(&input.layout, if input.rotated { sets } else { 1 })?;
            Ok(DeviceInput { input, on_device, on_host: Vec::new() })
        };
        let tensors = inputs.into_iter().map(place).collect::<Result<_>>()?;
        let mut inputs = Self { device, sets, seed, fresh: false, tensors };
        inputs.fill().map(|()| inputs)
    }

    fn fill(&mut self) -> Result<()> {
        for (which, DeviceInput { input, on_device, on_host }) in self.tensors.iter_mut().enumerate() {
            if self.fresh && !input.refreshed {
                continue;
            }
            let seed = (8 * self.seed + which as u64) << 32 | if self.fresh { FRESH } else { 0 };
            match &input.fill {
                // Rotating is much faster than sampling, and changes every row just as well.
                Fill::Random(_) if self.fresh && input.layout.elements() > CHUNK => {
                    on_host.rotate_left(FRESH_SHIFTS[which % FRESH_SHIFTS.len()] * input.layout.dtype.bytes());
                }
                Fill::Random(distribution) => *on_host = random_bytes(&input.layout, *distribution, seed, 1.0),
                Fill::Given(bytes) => *on_host = bytes(),
            }
            let (name, given, wanted) = (input.name, on_host.len(), input.layout.dense_bytes());
            ensure!(given == wanted, Value, "expected {wanted} bytes for the input {name}, got {given}");
            on_device.upload(on_host)?;
        }
        self.device.synchronize()
    }

    /// Gives the `refreshed` inputs new values, at the same addresses.
    pub fn refresh(&mut self) -> Result<()> {
        self.fresh = true;
        self.fill()
    }

    /// Describes any change that a call has made to the first set, and undoes it.
    pub fn restore(&mut self, full: bool) -> Result<Option<String>> {
        let mut changes = Vec::new();
        for DeviceInput { input, on_device, on_host } in &mut self.tensors {
            if let Some(byte) = on_device.first_difference(on_host, full)? {
                let index = unravel(byte / input.layout.dtype.bytes(), input.layout.shape());
                changes.push(format!("it changed its input {}, first at {index:?}", input.name));
                on_device.upload(on_host)?;
            }
        }
        Ok((!changes.is_empty()).then(|| changes.join("; ")))
    }

    pub fn each_set<T>(&self, make: impl Fn(usize) -> Result<T>) -> Result<Vec<T>> {
        (0..self.sets).map(make).collect()
    }

    /// The set's index wraps around.
    pub fn find(&self, name: &str, set: usize) -> Option<View> {
        self.tensors.iter().find(|placed| placed.input.name == name).map(|placed| placed.on_device.view(set))
    }

    pub fn view(&self, name: &str, set: usize) -> Result<View> {
        self.find(name, set).ok_or_else(|| invalid(format!("there is no input {name}")))
    }

    /// The host's copies, keyed by the device addresses of the first set.
    pub fn regions(&self) -> impl Iterator<Item = (u64, &[u8])> {
        self.tensors.iter().map(|placed| (placed.on_device.view(0).address, placed.on_host.as_slice()))
    }

    pub fn memory(&self) -> Memory<'_> {
        self.regions().collect()
    }

    /// How much of a large result to check.
    pub fn coverage(&self) -> Coverage {
        let budget = rayon::current_num_threads().min(CHECK_THREADS) as u64 * CHECK_BUDGET;
        let thinning = if self.fresh { FRESH_DIVISOR } else { 1 };
        Coverage::Sampled { seed: self.seed + u64::from(self.fresh), budget: budget / thinning }
    }

    /// Each input's address and layout, for peers.
    pub fn places(&self) -> Value {
        let place = |DeviceInput { input, on_device: buffers, .. }: &DeviceInput| {
            let (view, count, step) = (buffers.view(0), buffers.count(), buffers.stride());
            let (address, dtype, shape) = (view.address, view.dtype.name(), view.shape());
            (input.name, json!({"address": address, "dtype": dtype, "shape": shape, "count": count, "step": step}))
        };
        self.tensors.iter().map(place).collect()
    }
}
