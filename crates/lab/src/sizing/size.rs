//! `undivided size`: a model's GEMMs, what they waste, and nearby sizes that run faster.

use std::path::PathBuf;

use undivided::internal::runtime::Gpu;
use undivided::{DType, Device, Result};
use undivided_core::ensure;
use undivided_cuda::plan::Chip;

use super::config::{Config, ModelSizes};
use super::measure::{Seconds, Timings};
use super::model::{Block, CausalAttention, Model, Setting, Shape};
use super::prediction::Predictor;
use super::proposals::{MIN_GAIN, Proposal, proposals};
use super::sizes::size as parse_size;
use crate::Peers;
use crate::cli::SUCCESS;
use crate::fields::float_type;
use crate::output::{duration, print, throughput};
use crate::session::{Session, TimingOptions};
use crate::table::Table;

const DEFAULT_LENGTH: usize = 2048;

fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok().filter(|number| (0.0..=50.0).contains(number));
    number.map(|number: f64| number / 100.0).ok_or("expected a percentage from 0 to 50")
}

#[derive(clap::Args)]
pub struct Arguments {
    /// A Hugging Face config.json, or its folder. Flags replace its sizes
    #[arg(value_name = "CONFIG", required_unless_present = "hidden")]
    config: Option<PathBuf>,
    #[command(flatten)]
    sizes: ModelSizes,
    /// Sequences in a microbatch
    #[arg(long, value_name = "N", value_parser = parse_size, default_value_t = 4)]
    batch: usize,
    /// Tokens in a sequence [default: 2048, or the model's maximum if that is less]
    #[arg(long, value_name = "N", value_parser = parse_size)]
    seq: Option<usize>,
    /// The tensor-parallel degree
    #[arg(long, visible_alias = "tensor-parallel", value_name = "N", value_parser = parse_size, default_value_t = 1)]
    tp: usize,
    /// Shard the vocabulary across the ranks too
    #[arg(long)]
    split_vocab: bool,
    /// Model attention as two batched GEMMs, in place of one causal kernel
    #[arg(long)]
    unfused: bool,
    /// float16, bfloat16 or float32 [default: the config's if it has 16 bits, or else float16]
    #[arg(long, value_parser = float_type)]
    dtype: Option<DType>,
    /// How far a proposal's parameters may be from the model's
    #[arg(long, value_name = "PERCENT", value_parser = percentage, default_value = "2")]
    tolerance: f64,
    /// cpu, cuda or cuda:N [default: a GPU if there is one]
    #[arg(long)]
    device: Option<Device>,
    /// Only predict, even with a GPU
    #[arg(long, conflicts_with_all = ["measure", "out", "peers"])]
    predict: bool,
    /// Measure even on the CPU. The proposals are still those for a GPU
    #[arg(long)]
    measure: bool,
    #[command(flatten)]
    timed: TimingOptions,
}

impl Arguments {
    fn resolved(&self) -> Result<(Model, Setting)> {
        let config = self.config.as_deref().map(Config::read).transpose()?;
        let context = config.as_ref().and_then(|config| config.context).unwrap_or(DEFAULT_LENGTH);
        let setting = Setting {
            batch: self.batch,
            length: self.seq.unwrap_or(context.min(DEFAULT_LENGTH)),
            ranks: self.tp,
            split_vocab: self.split_vocab,
            fused: !self.unfused,
            dtype: self.dtype.or(config.as_ref().and_then(|config| config.dtype)).unwrap_or(DType::F16),
        };
        Ok((self.sizes.model(config.as_ref())?, setting))
    }
}

fn parameter_count(parameters: f64) -> String {
    match parameters {
        count @ ..1e9 => format!("{:.1} M", count / 1e6),
        count => format!("{:.3} B", count / 1e9),
    }
}

/// The table of blocks, and the list of what they waste.
fn blocks(model: &Model, predictor: &mut Predictor) -> Result<String> {
    let headings =
        ["block", ">batch", ">rows", ">in", ">out", ">tile", ">tiles", ">waves", ">predicted", ">TFLOP/s", ">share"];
    let (whole, mut table, mut waste) = (predictor.seconds(model)?, Table::new(&headings), String::new());
    for block in model.blocks(&predictor.setting)? {
        let prediction = predictor.block(&block)?;
        let sizes = match block.shape {
            Shape::Gemm(gemm) => [gemm.batch, gemm.rows, gemm.inner, gemm.columns],
            Shape::Attention(CausalAttention { batch, length, heads, dim, .. }) => [batch * heads, length, dim, length],
        };
        let figures = [
            format!("{}x{}", prediction.tile[0], prediction.tile[1]),
            prediction.tiles.to_string(),
            format!("{:.2}", prediction.waves),
            duration(prediction.seconds),
            throughput(block.shape.flops() / prediction.seconds / 1e12),
            format!("{:.1}%", 100.0 * block.repeats * prediction.seconds / whole),
        ];
        let cells = [block.name.to_owned()].into_iter().chain(sizes.map(|size| size.to_string())).chain(figures);
        table.push(Vec::from_iter(cells), false);
        waste.extend(prediction.waste.iter().map(|clause| format!("  {}: {clause}\n", block.name)));
    }

    let waste = if waste.is_empty() { "  none of 1% or more\n" } else { &waste };
    Ok(format!("{}\nWaste:\n{waste}", table.text()))
}

/// Describes the sizes in which `new` differs from `old`.
fn changes(old: &Model, new: &Model) -> String {
    let heads = |model: &Model| (model.heads, model.kv_heads, model.head_dim);
    let changes = [
        (new.hidden != old.hidden).then(|| format!("hidden {}", new.hidden)),
        (heads(new) != heads(old)).then(|| new.describe_heads()),
        (new.mlp != old.mlp).then(|| format!("MLP {}", new.mlp)),
        (new.experts != old.experts).then(|| format!("experts of {}", new.width())),
        (new.vocab != old.vocab).then(|| format!("vocabulary {}", new.vocab)),
    ];
    changes.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn advice(old: &Model, found: &[Proposal], predictor: &mut Predictor, measured: Option<&Timings>) -> Result<String> {
    let setting = predictor.setting;
    // Predicted, then measured.
    let mut seconds = |model: &Model| -> Result<[Option<f64>; 3]> {
        let blocks = model.blocks(&setting)?;
        let repeated = blocks.iter().map(|block| (block, block.repeats));
        let Seconds { ours, best_peer } = measured.map(|measured| measured.total(repeated)).unwrap_or_default();
        Ok([Some(predictor.seconds(model)?), ours, best_peer])
    };
    let headings =
        ["change", "sizes", ">parameters", ">", ">predicted", ">gain", ">measured", ">gain", ">best peers", ">gain"];
    let (before, mut table) = (seconds(old)?, Table::new(&headings));
    let proposed = found.iter().filter_map(|proposal| Some((proposal.kind, proposal.model?)));
    for (kind, model) in [("none", *old)].into_iter().chain(proposed) {
        let moved = 100.0 * (model.parameters() / old.parameters() - 1.0);
        let (sizes, moved) = if model == *old {
            ("as given".into(), String::new())
        } else {
            (changes(old, &model), format!("{moved:+.2}%"))
        };
        let (mut row, work) =
            (vec![kind.into(), sizes, parameter_count(model.parameters()), moved], model.relative_work(old, &setting)?);
        for (before, after) in before.into_iter().zip(seconds(&model)?) {
            let gain = before.zip(after).filter(|_| model != *old).map(|(before, after)| before / after * work);
            row.extend([after.map(duration), gain.map(|gain| format!("{gain:.3}x"))].map(Option::unwrap_or_default));
        }
        table.push(row, false);
    }

    let mut text = format!("Proposals:\n{}", table.text());
    let kept: Vec<_> = found.iter().filter(|proposal| proposal.model.is_none()).map(|proposal| proposal.kind).collect();
    if !kept.is_empty() {
        let min = 100.0 * (MIN_GAIN - 1.0);
        text += &format!(
            "\nKeep: {}. No nearby size within the tolerance is predicted to gain {min:.1}%.\n",
            kept.join(", ")
        );
    }
    text += "\nA time is the sum of one rank's blocks in a forward pass. A gain is in FLOP/s.\n";
    let [_, _, best_peer] = before;
    Ok(text + if best_peer.is_some() { "On a GPU the best peer of each GEMM is cuBLAS.\n" } else { "" })
}

pub fn size(arguments: &Arguments, peers: &mut dyn Peers) -> Result<u8> {
    let ((model, setting), device) = (arguments.resolved()?, arguments.device.unwrap_or_else(Device::best));
    let measures = !arguments.predict && (device != Device::Cpu || arguments.measure);
    let TimingOptions { out, peers: named, .. } = &arguments.timed;
    let wants_times = out.is_some() || named.is_some();
    ensure!(measures || !wants_times, Value, "--out and --peers need measurements: a GPU, or else --measure");
    let mut session = measures.then(|| Session::new(device, &arguments.timed, peers)).transpose()?;
    let gpu = if let Device::Cuda(ordinal) = device { Some(Gpu::get(ordinal)?) } else { None };
    let mut predictor = Predictor::new(gpu.map_or(Chip::H100, |gpu| *gpu.chip()), setting);
    let found = proposals(&model, &mut predictor, arguments.tolerance)?;

    let chip = gpu.map_or("an H100".into(), |gpu| format!("{} at an H100's clocks", gpu.name()));
    let how = match measures {
        true => format!("and then measured on {device}"),
        false if arguments.predict => "and not measured".into(),
        false => "and not measured, as no GPU is in use".into(),
    };
    print(&format!(
        "Model: {}, {} layers; {} parameters{}\nRun: {}\nTimes are predicted for undivided's kernels on {chip}, {how}.\n\n{}\n",
        model.describe(),
        model.layers,
        parameter_count(model.parameters()),
        model.experts.map(|_| format!(", {} active", parameter_count(model.active_parameters()))).unwrap_or_default(),
        setting.describe(),
        blocks(&model, &mut predictor)?
    ))?;
    let mut measured = None;
    if let Some(session) = &mut session {
        let models = [model].into_iter().chain(found.iter().filter_map(|proposal| proposal.model));
        let blocks: Vec<Vec<Block>> = models.map(|model| model.blocks(&setting)).collect::<Result<_>>()?;
        measured = Some(Timings::run(session, "size", blocks.concat())?);
        print("\n")?;
    }
    print(&advice(&model, &found, &mut predictor, measured.as_ref())?)?;
    Ok(measured.map_or(SUCCESS, |measured| measured.status))
}
