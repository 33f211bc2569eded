//! Blocks, checked and timed: each shape once, however many models have it.

use std::collections::{HashMap, HashSet};

use undivided::Result;

use super::model::{Block, CausalAttention, Shape};
use crate::benchmark::Entry;
use crate::cli::{FAILED, SUCCESS};
use crate::operation::Workload;
use crate::session::Session;

/// Our kernels, and the fastest peer that passed.
pub const SIDES: usize = 2;

pub struct Timings {
    seconds: HashMap<Shape, [Option<f64>; SIDES]>,
    pub status: u8,
}

/// Each block has a suite of its own, so that a report draws it apart.
fn workload(command: &str, block: &Block) -> Workload {
    let workload = match block.shape {
        Shape::Gemm(gemm) => Workload::new(format!("{}_{}", block.name, gemm.label()), gemm),
        Shape::Attention(heads @ CausalAttention { sizes: [batch, length, count, dim], .. }) => {
            let attention = heads.attention();
            Workload::new(format!("attention_b{batch}_s{length}_h{count}on{}_d{dim}", attention.kv_heads), attention)
        }
    };
    Workload { suite: format!("{command}_{}", block.name), ..workload }
}

impl Timings {
    /// It prints the table of `bench` as it goes.
    pub fn run(session: &mut Session, command: &str, blocks: impl IntoIterator<Item = Block>) -> Result<Self> {
        let mut seen = HashSet::new();
        let blocks: Vec<_> = blocks.into_iter().filter(|block| seen.insert(block.shape)).collect();
        let workloads: Vec<_> = blocks.iter().map(|block| workload(command, block)).collect();
        let mut times = Vec::new();
        let table = session.run_each(&workloads, |entries| {
            let fastest = |ours| {
                let side = entries.iter().filter(|entry| entry.is_ours() == ours);
                side.filter_map(Entry::seconds).min_by(f64::total_cmp)
            };
            times.push([true, false].map(fastest));
        })?;
        let seconds = blocks.iter().map(|block| block.shape).zip(times).collect();
        Ok(Self { seconds, status: if table.failed == 0 { SUCCESS } else { FAILED } })
    }

    /// Of blocks, each run some number of times. A side has no sum if one of them failed or did not fit.
    pub fn total<'a>(&self, blocks: impl Iterator<Item = (&'a Block, f64)> + Clone) -> [Option<f64>; SIDES] {
        let of = |side: usize, (block, repeats): (&Block, f64)| Some(self.seconds.get(&block.shape)?[side]? * repeats);
        std::array::from_fn(|side| blocks.clone().map(|block| of(side, block)).sum())
    }
}
