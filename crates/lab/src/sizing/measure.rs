//! Checks and times the blocks of models, each distinct shape once.

use std::collections::{HashMap, HashSet};

use undivided::Result;

use super::model::{Block, CausalAttention, Shape};
use crate::benchmark::Entry;
use crate::cli::status;
use crate::operation::Workload;
use crate::session::Session;

/// A time is `None` if no such implementation passed.
#[derive(Clone, Copy, Default)]
pub struct Seconds {
    pub ours: Option<f64>,
    pub best_peer: Option<f64>,
}

pub struct Timings {
    seconds: HashMap<Shape, Seconds>,
    pub status: u8,
}

/// Each block has a suite of its own, so that a report draws it apart.
fn workload(command: &str, block: &Block) -> Workload {
    let workload = match block.shape {
        Shape::Gemm(gemm) => Workload::new(format!("{}_{}", block.name, gemm.label()), gemm),
        Shape::Attention(causal @ CausalAttention { batch, length, heads, kv_heads, dim, .. }) => {
            Workload::new(format!("attention_b{batch}_s{length}_h{heads}on{kv_heads}_d{dim}"), causal.attention())
        }
    };
    Workload { suite: format!("{command}_{}", block.name), ..workload }
}

impl Timings {
    /// Prints the table of `bench` as it goes.
    pub fn run(session: &mut Session, command: &str, blocks: impl IntoIterator<Item = Block>) -> Result<Self> {
        let mut seen = HashSet::new();
        let blocks: Vec<_> = blocks.into_iter().filter(|block| seen.insert(block.shape)).collect();
        let workloads: Vec<_> = blocks.iter().map(|block| workload(command, block)).collect();
        let mut times = Vec::new();
        let table = session.run_all(&workloads, |entries| {
            let fastest = |ours| {
                let side = entries.iter().filter(|entry| entry.is_ours() == ours);
                side.filter_map(Entry::seconds).min_by(f64::total_cmp)
            };
            times.push(Seconds { ours: fastest(true), best_peer: fastest(false) });
        })?;
        let seconds = blocks.iter().map(|block| block.shape).zip(times).collect();
        Ok(Self { seconds, status: status(table.failed) })
    }

    /// The total time of blocks, each with its repeat count. `None` if any of them failed or did not fit in memory.
    pub fn total<'a>(&self, blocks: impl Iterator<Item = (&'a Block, f64)> + Clone) -> Seconds {
        let sum = |side: fn(&Seconds) -> Option<f64>| {
            blocks.clone().map(|(block, repeats)| Some(side(self.seconds.get(&block.shape)?)? * repeats)).sum()
        };
        Seconds { ours: sum(|seconds| seconds.ours), best_peer: sum(|seconds| seconds.best_peer) }
    }
}
