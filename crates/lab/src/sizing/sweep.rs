//! `undivided sweep`: throughput against sizes.

use clap::builder::PossibleValuesParser;
use clap::{Args, Subcommand};
use undivided::{DType, Device, Result};
use undivided_core::ensure;

use super::config::ModelSizes;
use super::measure::{Seconds, Timings};
use super::model::{BLOCKS, Block, Setting};
use super::sizes::{Sizes, combinations};
use crate::Peers;
use crate::cli::status;
use crate::error::invalid;
use crate::fields::float_type;
use crate::operation::Workload;
use crate::operations::matmul::Matmul;
use crate::output::{duration, print, throughput};
use crate::session::{Session, TimingOptions};
use crate::table::Table;

const SIZES: &str = "SIZES are sizes and ranges with commas between them: 1,2,64:256:64,1024:8192:x2. A range is \
    FIRST:LAST:STEP or FIRST:LAST:xFACTOR, and includes its end. Every combination runs.";

#[derive(Subcommand)]
pub enum Sweep {
    /// GEMMs of (rows, inner) by (inner, columns)
    #[command(after_help = SIZES)]
    Mm(Gemms),
    /// Batched GEMMs
    #[command(after_help = SIZES)]
    Bmm {
        /// Matrices in a batch
        #[arg(long, value_name = "SIZES")]
        batch: Sizes,
        #[command(flatten)]
        gemms: Gemms,
    },
    /// The GEMMs of a transformer layer
    #[command(after_help = SIZES)]
    Layer(Layers),
}

#[derive(Args)]
pub struct Gemms {
    /// Of the first matrix and of the result
    #[arg(long, value_name = "SIZES")]
    rows: Sizes,
    /// The size that is summed over
    #[arg(long, value_name = "SIZES")]
    inner: Sizes,
    /// Of the result
    #[arg(long, value_name = "SIZES")]
    columns: Sizes,
    /// Store the second matrix as (columns, inner), like a layer's weight
    #[arg(long)]
    transposed: bool,
    /// Time the two GEMMs of the backward pass
    #[arg(long)]
    backward: bool,
    #[command(flatten)]
    run: Run,
}

#[derive(Args)]
pub struct Layers {
    #[arg(long, value_name = "SIZES")]
    hidden: Sizes,
    #[arg(long, value_name = "SIZES")]
    heads: Sizes,
    /// KV heads [default: as many as heads]
    #[arg(long, value_name = "SIZES")]
    kv_heads: Option<Sizes>,
    /// The MLP's width [default: 4 × hidden, or about 8/3 if gated]
    #[arg(long, value_name = "SIZES")]
    mlp: Option<Sizes>,
    /// Run the logits too, for this vocabulary
    #[arg(long, value_name = "SIZES", required_if_eq("blocks", "logit_block"))]
    vocab: Option<Sizes>,
    /// Sequences in a microbatch
    #[arg(long, value_name = "SIZES", default_value = "4")]
    batch: Sizes,
    /// Tokens in a sequence
    #[arg(long, value_name = "SIZES", default_value = "2048")]
    seq: Sizes,
    /// The tensor-parallel degree
    #[arg(long, visible_alias = "tensor-parallel", value_name = "SIZES", default_value = "1")]
    tp: Sizes,
    /// Give the MLP a gate, as SwiGLU has
    #[arg(long)]
    gated: bool,
    /// Shard the vocabulary across the ranks too
    #[arg(long)]
    split_vocab: bool,
    /// Run the block `attention`, one causal kernel, in place of its two GEMMs
    #[arg(long)]
    fused: bool,
    /// Run only these blocks
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = PossibleValuesParser::new(BLOCKS))]
    blocks: Vec<String>,
    #[command(flatten)]
    run: Run,
}

#[derive(Args)]
struct Run {
    /// float16, bfloat16 or float32 [default: float16, or float32 on the CPU]
    #[arg(long, value_parser = float_type)]
    dtype: Option<DType>,
    /// cpu, cuda or cuda:N [default: a GPU if there is one]
    #[arg(long)]
    device: Option<Device>,
    #[command(flatten)]
    timed: TimingOptions,
}

impl Run {
    fn resolved(&self) -> (Device, DType) {
        let device = self.device.unwrap_or_else(Device::best);
        (device, self.dtype.unwrap_or(if device == Device::Cpu { DType::F32 } else { DType::F16 }))
    }
}

impl Gemms {
    fn sweep(&self, kind: &str, batches: &[usize], peers: &mut dyn Peers) -> Result<u8> {
        let ((device, dtype), &Self { transposed, backward, .. }) = (self.run.resolved(), self);
        let workload = |[batch, rows, inner, columns]: [usize; 4]| {
            let gemm = Matmul { dtype, batch, rows, inner, columns, transposed, transposed_a: false, backward };
            let (layout, pass) = (if transposed { "_t" } else { "" }, if backward { "_bwd" } else { "" });
            let name = format!("{kind}_{}{layout}{pass}", gemm.label());
            Workload { suite: format!("sweep_{kind}"), ..Workload::new(name, gemm) }
        };
        let points = combinations([batches, &self.rows.0, &self.inner.0, &self.columns.0]).map_err(invalid)?;
        let workloads: Vec<_> = points.into_iter().map(workload).collect();
        let table = Session::new(device, &self.run.timed, peers)?.run_all(&workloads, |_| ())?;
        Ok(status(table.failed))
    }
}

/// One layer of a sweep.
struct Point {
    /// In the order of [`HEADINGS`].
    sizes: [usize; 8],
    blocks: Vec<Block>,
}

const HEADINGS: [&str; 8] = [">hidden", ">heads", ">kv-heads", ">mlp", ">vocab", ">batch", ">seq", ">tp"];

impl Layers {
    /// A size of 0 is one that was not given.
    fn point(&self, sizes: [usize; 8], dtype: DType) -> Result<Point> {
        let [hidden, heads, kv_heads, mlp, vocab, ..] = sizes.map(|size| (size > 0).then_some(size));
        let [.., batch, length, ranks] = sizes;
        let (gated, vocab) = (Some(self.gated), vocab.or(Some(1)));
        let model = ModelSizes { hidden, heads, kv_heads, mlp, vocab, gated, ..ModelSizes::default() }.model(None)?;
        let named = |name: &str| self.blocks.iter().any(|block| block == name);
        let setting = |fused| Setting { batch, length, ranks, split_vocab: self.split_vocab, fused, dtype };
        let mut blocks = model.blocks(&setting(self.fused))?;
        // A named attention block runs with or without `--fused`.
        let others = model.blocks(&setting(!self.fused))?.into_iter().filter(|block| named(block.name));
        blocks.extend(others.filter(|block| block.is_attention()));
        blocks.retain(|block| self.blocks.is_empty() || named(block.name));
        blocks.retain(|block| block.is_in_layer() || self.vocab.is_some());
        Ok(Point {
            sizes: [model.hidden, model.heads, model.kv_heads, model.mlp, sizes[4], batch, length, ranks],
            blocks,
        })
    }

    fn sweep(&self, peers: &mut dyn Peers) -> Result<u8> {
        let (device, dtype) = self.run.resolved();
        let [kv_heads, mlp, vocab] =
            [&self.kv_heads, &self.mlp, &self.vocab].map(|sizes| sizes.as_ref().map_or(&[0][..], |sizes| &sizes.0));
        let lists = [&self.hidden.0, &self.heads.0, kv_heads, mlp, vocab, &self.batch.0, &self.seq.0, &self.tp.0];
        let (mut layers, mut errors) = (Vec::new(), Vec::new());
        for sizes in combinations(lists).map_err(invalid)? {
            self.point(sizes, dtype).map_or_else(|error| errors.push(error), |point| layers.push(point));
        }
        ensure!(!layers.is_empty(), Value, "no combination of these sizes is a valid layer: {}", errors[0]);
        if let Some(first) = errors.first() {
            eprintln!("note: {} combinations are not valid layers, and are left out; the first: {first}", errors.len());
        }
        let mut session = Session::new(device, &self.run.timed, peers)?;
        let blocks = layers.iter().flat_map(|point| point.blocks.iter().copied());
        let measured = Timings::run(&mut session, "sweep", blocks)?;
        if layers[0].blocks.iter().any(Block::is_in_layer) {
            print(&format!("\nThe sum of each layer's blocks, without the logits:\n{}", totals(&layers, &measured)))?;
        }
        Ok(measured.status)
    }
}

fn totals(layers: &[Point], measured: &Timings) -> String {
    let mut table = Table::new(&[&HEADINGS[..], &[">time", ">TFLOP/s", ">best peers", ">TFLOP/s"]].concat());
    for point in layers {
        let blocks = point.blocks.iter().filter(|block| block.is_in_layer());
        let flops: f64 = blocks.clone().map(|block| block.shape.flops()).sum();
        let figures = |seconds: f64| [duration(seconds), throughput(flops / seconds / 1e12)];
        let Seconds { ours, best_peer } = measured.total(blocks.map(|block| (block, 1.0)));
        let times = [ours, best_peer].into_iter().flat_map(|seconds| seconds.map(figures).unwrap_or_default());
        let sizes = point.sizes.map(|size| if size > 0 { size.to_string() } else { String::new() });
        table.push(Vec::from_iter(sizes.into_iter().chain(times)), false);
    }
    table.text()
}

/// A point that does not fit in memory gets its row and its record, and leaves the status alone.
pub fn sweep(sweep: &Sweep, peers: &mut dyn Peers) -> Result<u8> {
    match sweep {
        Sweep::Mm(gemms) => gemms.sweep("mm", &[1], peers),
        Sweep::Bmm { batch, gemms } => gemms.sweep("bmm", &batch.0, peers),
        Sweep::Layer(layers) => layers.sweep(peers),
    }
}
