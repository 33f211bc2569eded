//! A workload's inputs, on the device and on the host.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;
use rayon::prelude::*;
use serde_json::{Value, json};
use undivided::{Error, ErrorKind};
use undivided_core::{Result, View, ensure};
use undivided_reference::{Coverage, Memory, encode};

use crate::device::{BenchDevice, Buffers};

/// Elements from one generator. It is fixed, so that inputs don't depend on the number of threads.
const CHUNK: usize = 1 << 16;
/// Sets the fresh inputs' generators apart from the first ones'.
const FRESH: u64 = 1 << 31;
/// Elements by which large inputs move to become fresh: each by another prime, so that they meet in new pairs.
const FRESH_SHIFTS: [usize; 4] = [13, 29, 43, 61];
/// The reference has up to this many threads' worth of this many multiply-adds. More threads only end sooner.
const CHECK_BUDGET: (usize, u64) = (4, 500_000_000);
/// The fresh check has this many times fewer rows than the first.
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
    /// It is asked for the bytes once there is room for them.
    Given(Box<dyn Fn() -> Vec<u8>>),
}

/// One contiguous tensor that an operation reads.
pub struct Input {
    pub name: &'static str,
    pub layout: View,
    pub fill: Fill,
    /// Each set has a copy of its own. Otherwise they share one, which may stay in a cache.
    pub rotated: bool,
    /// It is drawn anew for the check after the timing, so no contender may prepare anything from its values.
    pub refreshed: bool,
    /// Calls may change it, as long as each leaves the same as the first.
    pub written: bool,
}

impl Input {
    /// Rotated and refreshed.
    pub fn random(name: &'static str, layout: View, distribution: Distribution) -> Self {
        Self { name, layout, fill: Fill::Random(distribution), rotated: true, refreshed: true, written: false }
    }

    /// Neither rotated nor refreshed.
    pub fn given(name: &'static str, layout: View, bytes: impl Fn() -> Vec<u8> + 'static) -> Self {
        Self { name, layout, fill: Fill::Given(Box::new(bytes)), rotated: false, refreshed: false, written: false }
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

/// Sets of inputs with the same values.
pub struct Inputs<'a> {
    device: &'a BenchDevice,
    pub sets: usize,
    seed: u64,
    /// Whether they have been drawn anew.
    pub fresh: bool,
    tensors: Vec<DeviceInput<'a>>,
}

fn random_bytes(layout: &View, distribution: Distribution, seed: u64) -> Vec<u8> {
    let (mut bytes, size) = (vec![0; layout.dense_bytes()], layout.dtype.bytes());
    bytes.par_chunks_mut(CHUNK * size).enumerate().for_each(|(chunk, bytes)| {
        let mut random = SmallRng::seed_from_u64(seed | chunk as u64);
        for element in bytes.chunks_exact_mut(size) {
            let value: f64 = match distribution {
                Distribution::Normal => random.sample(StandardNormal),
                Distribution::Spiky => random.sample::<f64, _>(StandardNormal) * f64::from(random.random_range(1..=4)),
                Distribution::Uniform => random.random_range(-1.0..1.0),
            };
            encode(layout.dtype, value, element);
        }
    });
    bytes
}

/// The indices of a contiguous tensor's element.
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
                // Moving the values is much faster than drawing them, and gives each row others just as well.
                Fill::Random(_) if self.fresh && input.layout.elements() > CHUNK => {
                    on_host.rotate_left(FRESH_SHIFTS[which % FRESH_SHIFTS.len()] * input.layout.dtype.bytes());
                }
                Fill::Random(distribution) => *on_host = random_bytes(&input.layout, *distribution, seed),
                Fill::Given(bytes) => *on_host = bytes(),
            }
            let (name, given, wanted) = (input.name, on_host.len(), input.layout.dense_bytes());
            ensure!(given == wanted, Value, "the input {name} has {given} bytes; {wanted} would fit");
            on_device.upload(on_host)?;
        }
        self.device.synchronize()
    }

    /// Gives the refreshed inputs other values, where they lie.
    pub fn refresh(&mut self) -> Result<()> {
        self.fresh = true;
        self.fill()
    }

    /// Says where a call has changed the first set, and puts that right.
    pub fn restore(&mut self, full: bool) -> Result<Option<String>> {
        let mut changes = Vec::new();
        for DeviceInput { input, on_device, on_host } in self.tensors.iter_mut().filter(|placed| !placed.input.written)
        {
            if let Some(byte) = on_device.first_difference(on_host, full)? {
                let index = unravel(byte / input.layout.dtype.bytes(), input.layout.shape());
                changes.push(format!("it changed its input {}, first at {index:?}", input.name));
                on_device.upload(on_host)?;
            }
        }
        Ok((!changes.is_empty()).then(|| changes.join("; ")))
    }

    /// The sets repeat, so any index has one.
    pub fn find(&self, name: &str, set: usize) -> Option<View> {
        self.tensors.iter().find(|placed| placed.input.name == name).map(|placed| placed.on_device.view(set))
    }

    pub fn view(&self, name: &str, set: usize) -> Result<View> {
        self.find(name, set).ok_or_else(|| Error::new(ErrorKind::Value, format!("there is no input {name}")))
    }

    /// The host's copies, by the addresses of the first set.
    pub fn regions(&self) -> impl Iterator<Item = (u64, &[u8])> {
        self.tensors.iter().map(|placed| (placed.on_device.view(0).address, placed.on_host.as_slice()))
    }

    pub fn memory(&self) -> Memory<'_> {
        self.regions().collect()
    }

    /// How much of a large result to check.
    pub fn coverage(&self) -> Coverage {
        let budget = rayon::current_num_threads().min(CHECK_BUDGET.0) as u64 * CHECK_BUDGET.1;
        let thinning = if self.fresh { FRESH_DIVISOR } else { 1 };
        Coverage::Sampled { seed: self.seed + u64::from(self.fresh), budget: budget / thinning }
    }

    /// Where each input lies, for peers.
    pub fn places(&self) -> Value {
        let place = |DeviceInput { input, on_device: buffers, .. }: &DeviceInput| {
            let (view, count, step) = (buffers.view(0), buffers.count(), buffers.step());
            let (address, dtype, shape) = (view.address, view.dtype.name(), view.shape());
            (input.name, json!({"address": address, "dtype": dtype, "shape": shape, "count": count, "step": step}))
        };
        self.tensors.iter().map(place).collect()
    }
}
