//! A workload's inputs, on the device and on the host.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;
use rayon::prelude::*;
use serde_json::{Value, json};
use undivided_core::reference::{Coverage, Expectation, Memory, Upstream, encode};
use undivided_core::{Result, View};

use crate::rig::{Copies, Rig};
use crate::workload::{Distribution, Operands, Workload};

/// Elements from one generator. It is fixed, so that inputs don't depend on the number of threads.
const CHUNK: usize = 1 << 16;
const TOKENS: [&str; 4] = ["q", "k", "v", "grad"];
const OFFSETS: [&str; 2] = ["cu_seqlens_q", "cu_seqlens_k"];

struct Input<'a> {
    name: &'static str,
    on_device: Copies<'a>,
    on_host: Vec<u8>,
}

/// Sets of inputs with the same values, which share their offsets, mask and bias.
pub struct Inputs<'a> {
    pub workload: &'a Workload,
    pub sets: usize,
    layouts: Operands,
    tensors: Vec<Input<'a>>,
}

fn drawn(layout: &View, distribution: Distribution, seed: u64) -> Vec<u8> {
    let (mut bytes, size) = (vec![0; layout.dense_bytes()], layout.dtype.bytes());
    bytes.par_chunks_mut(CHUNK * size).enumerate().for_each(|(chunk, bytes)| {
        let mut random = SmallRng::seed_from_u64(seed << 32 | chunk as u64);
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

impl<'a> Inputs<'a> {
    /// Enough sets that together they have `least_bytes`, and at least one.
    pub fn new(rig: &'a Rig, workload: &'a Workload, least_bytes: usize) -> Result<Self> {
        let layouts = workload.operands()?;
        let tokens = &layouts.tokens[..3 + usize::from(workload.backward)];
        let sets = least_bytes.div_ceil(tokens.iter().map(View::dense_bytes).sum()).max(1);
        let mut tensors = Vec::new();
        let mut add = |name, layout: &View, count, on_host: Vec<u8>| {
            let mut on_device = rig.allocate(layout, count)?;
            on_device.upload(&on_host).map(|()| tensors.push(Input { name, on_device, on_host }))
        };
        let draw = |layout: &View, which: usize| drawn(layout, workload.distribution, 8 * workload.seed + which as u64);
        for (which, layout) in tokens.iter().enumerate() {
            add(TOKENS[which], layout, sets, draw(layout, which))?;
        }
        if let Some(layout) = &layouts.bias {
            add("bias", layout, 1, draw(layout, TOKENS.len()))?;
        }
        if let Some(([layout, _], lists)) = layouts.offsets.zip(workload.offsets()) {
            for (name, offsets) in OFFSETS.into_iter().zip(lists) {
                add(name, &layout, 1, offsets.into_iter().flat_map(i32::to_ne_bytes).collect())?;
            }
        }
        if let Some(layout) = &layouts.mask {
            let row = |query| (0..workload.keys).map(|key| u8::from(workload.sees(query, key))).collect();
            add("mask", layout, 1, (0..workload.queries).into_par_iter().map(row).collect::<Vec<Vec<_>>>().concat())?;
        }
        rig.synchronize()?;
        Ok(Self { workload, sets, layouts, tensors })
    }

    /// The sets repeat, so any index has one.
    pub fn operands(&self, set: usize) -> Operands {
        let find = |name| self.tensors.iter().find(|input| input.name == name).map(|input| input.on_device.view(set));
        Operands {
            tokens: std::array::from_fn(|which| find(TOKENS[which]).unwrap_or(self.layouts.tokens[which])),
            offsets: find(OFFSETS[0]).zip(find(OFFSETS[1])).map(Into::into),
            mask: find("mask"),
            bias: find("bias"),
        }
    }

    /// The layouts of the output, or of dq, dk and dv.
    pub fn result_layouts(&self) -> &[View] {
        &self.layouts.tokens[if self.workload.backward { 0..3 } else { 3..4 }]
    }

    pub fn expectation(&self) -> Result<Expectation> {
        let on_host = self.tensors.iter().map(|input| (input.on_device.view(0).address, input.on_host.as_slice()));
        let (memory, operands): (Memory, _) = (on_host.collect(), self.operands(0));
        let (problem, coverage) = (self.workload.problem(&operands)?, Coverage::quick(self.workload.seed));
        let upstream = Upstream { grad: operands.tokens[3], grad_lse: None, dbias: false, dsinks: false };
        match self.workload.backward {
            true => Expectation::backward(&problem, &upstream, &memory, coverage),
            false => Expectation::forward(&problem, &memory, coverage),
        }
    }

    /// Where each input lies, for peers.
    pub fn places(&self) -> Value {
        let place = |Input { name, on_device: copies, .. }: &Input| {
            let (view, count, step) = (copies.view(0), copies.count(), copies.step());
            let (address, dtype, shape) = (view.address, view.dtype.name(), view.shape());
            (*name, json!({"address": address, "dtype": dtype, "shape": shape, "count": count, "step": step}))
        };
        self.tensors.iter().map(place).collect()
    }
}
