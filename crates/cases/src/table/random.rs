//! Seeded combinations of every option.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use undivided_core::DType::{Bf16, F16, F32};
use undivided_core::attention::{Causal, Layout};

use super::features::{blocky_mask, slopes};
use crate::{Backprop, Case, Fill, Operand, Storage, Tier};

pub struct Dice(SmallRng);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(SmallRng::seed_from_u64(seed))
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.0.random_ratio(1, count)
    }

    pub fn up_to(&mut self, most: usize) -> usize {
        self.0.random_range(0..=most)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.up_to(choices.len() - 1)]
    }

    /// Short, beside the edge of a tile, or any.
    fn length(&mut self, most: usize) -> usize {
        match self.up_to(3) {
            0 => 1 + self.up_to(8),
            1 => 64 * (1 + self.up_to(most / 64 - 1)) + self.up_to(2) - 1,
            _ => 1 + self.up_to(most),
        }
    }

    fn storage(&mut self) -> Storage {
        use Storage::{Dense, Mirrored, Misaligned, Reversed, Sliced, Transposed};
        if self.one_in(3) { self.pick(&[Sliced, Sliced, Misaligned, Transposed, Reversed, Mirrored]) } else { Dense }
    }

    /// `shape` with some axes broadcast.
    fn broadcast(&mut self, shape: [usize; 4]) -> [usize; 4] {
        [0, 1, 2, 3].map(|axis| if self.one_in([2, 2, 4, 8][axis]) { 1 } else { shape[axis] })
    }
}

/// The case of `seed`, within `tier`.
pub fn random(seed: u64, tier: Tier) -> Case {
    let mut dice = Dice::new(seed);
    let longest = if tier == Tier::Tiny { 260 } else { 800 };
    loop {
        let case = options(shape(seed, longest, &mut dice), &mut dice);
        if case.tier() <= tier {
            return case;
        }
    }
}

fn shape(seed: u64, longest: usize, dice: &mut Dice) -> Case {
    let dim =
        |dice: &mut Dice| if dice.one_in(4) { 1 + dice.up_to(255) } else { dice.pick(&[32, 64, 64, 80, 128, 256]) };
    let (kv_heads, group) = (1 + dice.up_to(1), dice.pick(&[1, 1, 2, 3]));
    let shape = [1 + dice.up_to(2), dice.length(longest), kv_heads * group, dim(dice)];
    let mut case = Case { kv_heads, ..Case::new(format!("random/{seed:03}"), shape) };
    case.keys = if dice.one_in(3) { case.queries } else { dice.length(longest) };
    case.value_dim = if dice.one_in(4) { dim(dice) } else { case.dim };
    case.layout = dice.pick(&[Layout::Bshd, Layout::Bhsd]);
    case.storages = [(); 4].map(|()| dice.storage());
    case.result_storage = dice.storage();
    if dice.one_in(4) {
        let count = 1 + dice.up_to(3);
        let mut lengths = || (0..count).map(|_| if dice.one_in(8) { 0 } else { dice.length(longest) }).collect();
        let [queries, keys]: [Vec<_>; 2] = [lengths(), lengths()];
        case = case.packed(&queries, &keys);
        (case.queries, case.keys) = (case.queries + dice.pick(&[0, 0, 5]), case.keys + dice.pick(&[0, 0, 9]));
    } else if dice.one_in(4) {
        let starts: Vec<_> = (0..case.batch).map(|_| dice.up_to(case.keys / 2) as i32).collect();
        let ends = starts.iter().map(|&start| start + dice.up_to(case.keys - start as usize) as i32).collect();
        case.key_range = Some([starts, ends]);
    }
    case.typed(dice.pick(&[Bf16, Bf16, F16, F16, F32]))
}

fn options(mut case: Case, dice: &mut Dice) -> Case {
    let (seed, packed) = (dice.0.random(), case.offsets.is_some());
    let sequences = case.offsets.as_ref().map_or(case.batch, |[offsets, _]| offsets.len() - 1);
    let dtype = dice.pick(&[F32, case.dtype]);
    case.causal = dice.pick(&[Causal::No, Causal::No, Causal::BottomRight, Causal::BottomRight, Causal::TopLeft]);
    if case.causal != Causal::TopLeft && dice.one_in(6) {
        case.diagonal = Some(dice.up_to(case.keys + 40) as i64 - 40);
    }
    if dice.one_in(3) {
        case.window = [(); 2].map(|()| if dice.one_in(4) { -1 } else { dice.length(192) as i64 - 1 });
    }
    case.scale = dice.one_in(3).then(|| dice.pick(&[-1.0, 0.5, 3.0]) / (case.dim as f64).sqrt());
    case.softcap = dice.one_in(4).then(|| dice.pick(&[1.0, 5.0, 30.0]));
    case.alibi =
        dice.one_in(4).then(|| slopes(dtype, &[sequences, case.heads][dice.up_to(1)..]).stored(dice.storage()));
    case.sinks =
        dice.one_in(4).then(|| Operand::new(dtype, &[case.heads], Fill::normal(seed, 3.0)).stored(dice.storage()));
    if !packed && dice.one_in(3) {
        case.mask = Some(blocky_mask(&dice.broadcast(case.scores()), seed).stored(dice.storage()));
        case.prepared = dice.one_in(2);
    }
    if !packed && dice.one_in(3) {
        let bias = Operand::new(dtype, &dice.broadcast(case.scores()), Fill::normal(seed ^ 1, 1.0));
        case.bias = Some(bias.stored(dice.storage()));
    }
    if dice.one_in(4) {
        (case.dropout, case.stored_seed) = (dice.pick(&[0.1, 0.5]), dice.one_in(2));
    }
    case.lse = !dice.one_in(4);
    case.backprop = dice.pick(&[Backprop::FromStatistics, Backprop::FromStatistics, Backprop::FromLse]);
    case.grad_lse = dice.one_in(4).then(|| Fill::normal(seed ^ 2, 2.0));
    case.extra_gradients = !dice.one_in(4);
    case.deterministic = dice.one_in(4);
    case.repeats = usize::from(case.deterministic);
    case
}
