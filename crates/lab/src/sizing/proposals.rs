//! The search for nearby sizes that run faster with about the same number of parameters.

use undivided_core::Result;

use super::model::Model;
use super::prediction::Predictor;

/// 64 16-bit elements are a cache line and a GEMM tile's K. Proposed sizes give each rank a multiple of it.
const MULTIPLE: usize = 64;
/// The relative change allowed in each size. The MLP's is larger, to compensate for the hidden size.
const VOCAB_RANGE: f64 = 0.01;
const HIDDEN_RANGE: f64 = 0.1;
const MLP_RANGE: f64 = 0.3;
/// Where there are more candidates than this for a size, only the rounder ones are tried.
const CANDIDATES: usize = 24;
/// Dims that attention kernels take without padding. Few models train well with wider heads than the last.
const HEAD_DIMS: [usize; 6] = [32, 64, 80, 96, 112, 128];
/// A gain below this is within the prediction's error.
pub const MIN_GAIN: f64 = 1.005;
/// The gain that a candidate needs over one that is closer to the original.
const TIE: f64 = 1.002;

pub struct Proposal {
    /// What it changes.
    pub kind: &'static str,
    /// `None`: nothing nearby is worth a change.
    pub model: Option<Model>,
}

/// Multiples of `unit` from `low` to `high`.
fn multiples(unit: usize, low: f64, high: f64) -> impl Iterator<Item = usize> {
    let (low, high) = (low.max(1.0).ceil() as usize, high as usize);
    let unit = unit * (high.saturating_sub(low) / unit).div_ceil(CANDIDATES).next_power_of_two();
    (low.next_multiple_of(unit)..=high).step_by(unit)
}

struct Search<'a> {
    original: Model,
    predictor: &'a mut Predictor,
    /// The fraction by which the parameter count may change.
    tolerance: f64,
}

impl Search<'_> {
    /// The vocabulary only grows, by tokens that are never used.
    fn vocabularies(&self, model: Model) -> impl Iterator<Item = Model> + use<> {
        let (unit, vocab) = (MULTIPLE * self.predictor.setting.vocab_ranks(), model.vocab as f64);
        let max = (vocab * (1.0 + VOCAB_RANGE)).max(model.vocab.next_multiple_of(unit) as f64);
        multiples(unit, vocab, max).map(move |vocab| Model { vocab, ..model })
    }

    /// The MLP widths that keep the parameter count near the original's.
    fn mlps(&self, model: Model) -> impl Iterator<Item = Model> + use<> {
        let (wanted, old, column) =
            (self.original.parameters(), self.original.width() as f64, model.parameters_per_column());
        let (exact, slack) =
            (model.width() as f64 + (wanted - model.parameters()) / column, wanted * self.tolerance / column);
        let (low, high) = ((exact - slack).max(old * (1.0 - MLP_RANGE)), (exact + slack).min(old * (1.0 + MLP_RANGE)));
        multiples(MULTIPLE * self.predictor.setting.ranks, low, high).map(move |width| model.with_width(width))
    }

    /// Head configurations with the original's ratio of total head width to hidden size, and its number of KV heads or
    /// its GQA group size. MLA heads are not changed.
    fn heads(&self, model: Model) -> Vec<Model> {
        let old = self.original;
        if old.mla.is_some() {
            return vec![model];
        }
        let width = (old.heads * old.head_dim) as u128 * model.hidden as u128;
        let near = |dim: &usize| (old.head_dim.div_ceil(2)..=old.head_dim * 2).contains(dim);
        let mut found = Vec::new();
        for head_dim in HEAD_DIMS.into_iter().chain([old.head_dim.next_multiple_of(16)]).filter(near) {
            let each = (old.hidden * head_dim) as u128;
            let Some(heads) = usize::try_from(width / each).ok().filter(|_| width.is_multiple_of(each)) else {
                continue;
            };
            let group = old.heads / old.kv_heads;
            let keeps_group =
                (heads.is_multiple_of(group) && (old.kv_heads > 1 || group == 1)).then_some(heads / group);
            let kv_heads = keeps_group.into_iter().chain((group > 1).then_some(old.kv_heads));
            found.extend(kv_heads.map(|kv_heads| Model { heads, kv_heads, head_dim, ..model }));
        }
        found
    }

    /// Nearby hidden sizes, each with matching heads and MLP widths.
    fn hiddens(&self, model: Model) -> Vec<Model> {
        let [low, high] = [-1.0, 1.0].map(|side| model.hidden as f64 * (1.0 + side * HIDDEN_RANGE));
        let hiddens = multiples(MULTIPLE, low, high).filter(|&hidden| hidden != model.hidden);
        let headed = hiddens.flat_map(|hidden| self.heads(Model { hidden, ..model }));
        headed.flat_map(|model| self.mlps(model)).collect()
    }

    /// The fastest valid candidate within the parameter tolerance, and its gain.
    fn fastest(&mut self, candidates: impl IntoIterator<Item = Model>) -> Option<(Model, f64)> {
        let old = self.original;
        let moved = |model: &Model| (model.parameters() / old.parameters() - 1.0).abs();
        let mut candidates: Vec<_> = candidates.into_iter().filter(|model| moved(model) <= self.tolerance).collect();
        let distance = |model: &Model| (model.hidden.abs_diff(old.hidden), model.head_dim.abs_diff(old.head_dim));
        candidates.sort_by(|one, other| distance(one).cmp(&distance(other)).then(moved(one).total_cmp(&moved(other))));
        let gains = candidates.into_iter().filter_map(|model| Some((model, self.predictor.gain(&old, &model).ok()?)));
        gains.reduce(|best, next| if next.1 > best.1 * TIE { next } else { best })
    }

    /// An unaligned size is always worth changing, since it slows other libraries more than our kernels.
    fn worthwhile(&mut self, is_unaligned: bool, candidates: impl IntoIterator<Item = Model>) -> Option<Model> {
        let old = self.original;
        let (model, gain) = self.fastest(candidates.into_iter().filter(|&model| model != old))?;
        (gain >= MIN_GAIN || is_unaligned).then_some(model)
    }
}

/// The best change of each size alone, and of several together if that is another.
pub fn proposals(model: &Model, predictor: &mut Predictor, tolerance: f64) -> Result<Vec<Proposal>> {
    predictor.gain(model, model)?;
    let (old, setting) = (*model, predictor.setting);
    let mut search = Search { original: old, predictor, tolerance };
    let is_unaligned = |size: usize, ranks: usize| !size.is_multiple_of(MULTIPLE * ranks);
    let [odd_hidden, odd_heads] = [is_unaligned(old.hidden, 1), !old.head_dim.is_multiple_of(16)];
    let [odd_mlp, odd_vocab] =
        [is_unaligned(old.width(), setting.ranks), is_unaligned(old.vocab, setting.vocab_ranks())];
    let alone = [
        ("vocabulary", search.worthwhile(odd_vocab, search.vocabularies(old))),
        (if old.experts.is_some() { "experts" } else { "MLP" }, search.worthwhile(odd_mlp, search.mlps(old))),
        ("heads", search.worthwhile(odd_heads, search.heads(old))),
        ("hidden", search.worthwhile(odd_hidden, search.hiddens(old))),
    ];

    let [padded, widened, headed, _] = alone.map(|(_, model)| model.unwrap_or(old));
    let merged = Model { vocab: padded.vocab, ..headed }.with_width(widened.width());
    let mut together: Vec<_> = [merged].into_iter().chain(search.mlps(merged)).filter(|_| !odd_hidden).collect();
    // The hidden size and the MLP stay unless they have earned a change alone.
    together.retain(|model| widened != old || model.width() == old.width());
    together.extend(alone[3].1.iter().flat_map(|_| search.hiddens(padded)));
    let together = search.worthwhile(odd_hidden || odd_heads || odd_mlp || odd_vocab, together);
    let together = together.filter(|&model| alone.iter().all(|(_, single)| *single != Some(model)));
    let alone = alone.into_iter().filter(|&(kind, _)| kind != "heads" || old.mla.is_none());
    let all = alone.chain(together.map(|model| ("together", Some(model))));
    Ok(all.map(|(kind, model)| Proposal { kind, model }).collect())
}

#[cfg(test)]
pub mod tests {
    use undivided_cuda::plan::Chip;

    use super::*;
    use crate::sizing::model::Setting;
    use crate::sizing::model::tests::{GPT_3, LLAMA_3, SETTING};

    /// The proposals, after checking what holds for all.
    pub fn advice(old: &Model, setting: &Setting) -> Result<Vec<Proposal>> {
        let found = proposals(old, &mut Predictor::new(Chip::H100, *setting), 0.02)?;
        for model in found.iter().filter_map(|proposal| proposal.model) {
            assert!(model != *old && model.check(setting.ranks).is_ok(), "{model:?}");
            assert!((model.parameters() / old.parameters() - 1.0).abs() <= 0.02, "{model:?}");
            assert!(model.vocab >= old.vocab && (model.layers, model.gated) == (old.layers, old.gated), "{model:?}");
        }
        Ok(found)
    }

    fn proposed(kind: &str, old: &Model, setting: &Setting) -> Option<Model> {
        advice(old, setting).unwrap().into_iter().find(|proposal| proposal.kind == kind)?.model
    }

    #[test]
    fn the_vocabulary_is_padded_for_each_rank() {
        assert_eq!(proposed("vocabulary", &GPT_3, &SETTING), Some(Model { vocab: 50304, ..GPT_3 }));
        let split = Setting { ranks: 8, split_vocab: true, ..SETTING };
        assert_eq!(proposed("vocabulary", &GPT_3, &split), Some(Model { vocab: 50688, ..GPT_3 }));
        assert_eq!(proposed("vocabulary", &LLAMA_3, &SETTING), None);
    }

    #[test]
    fn odd_sizes_get_round_ones() {
        let odd = Model { hidden: 4100, heads: 41, kv_heads: 41, head_dim: 100, mlp: 10933, vocab: 32001, ..LLAMA_3 };
        assert!(proposed("MLP", &odd, &SETTING).unwrap().mlp.is_multiple_of(64));
        let Model { hidden, heads, head_dim, mlp, vocab, .. } = proposed("together", &odd, &SETTING).unwrap();
        assert_eq!([hidden % 64, head_dim % 16, mlp % 64, vocab % 64, hidden - heads * head_dim], [0; 5]);
    }

    #[test]
    fn narrow_heads_are_widened_where_attention_counts() {
        let long = Setting { batch: 1, length: 16384, ..SETTING };
        let wider = Model { heads: 20, kv_heads: 20, head_dim: 128, ..GPT_3 };
        assert_eq!(proposed("heads", &GPT_3, &long), Some(wider));
    }
}
