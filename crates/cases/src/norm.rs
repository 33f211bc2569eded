//! The cases of the norms, RoPE and their gradients.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use undivided_core::norm::{Backward, Call, Kind, Pairing, Pass, Rotation};
use undivided_core::{DType, Result, View};
use undivided_reference::{Coverage, judge_norm};

use crate::buffers::Buffers;
use crate::{Backend, Checked, Fill, Operand, Outcome, Storage, Tier};

const TYPES: [DType; 3] = [DType::F32, DType::Bf16, DType::F16];
/// The rows of tables that positions index.
const COVERED: usize = 50;

#[derive(Clone)]
struct Rope {
    pairing: Pairing,
    table: Operand,
    positions: Option<Operand>,
}

/// A forward pass and then its gradients.
#[derive(Clone)]
pub struct Case {
    pub name: String,
    kind: Option<Kind>,
    eps: f64,
    x: Operand,
    residual: bool,
    weight: Option<Operand>,
    plus_one: bool,
    bias: Option<Operand>,
    rope: Option<Rope>,
    dtype: DType,
    /// Of the residual and the gradients that are given.
    other_storage: Storage,
    result_storage: Storage,
    /// Whether dweight and dbias are wanted.
    wanted: [bool; 2],
    has_bad_position: bool,
}

impl Case {
    fn new(name: &str, kind: Option<Kind>, dtype: DType, shape: &[usize]) -> Self {
        Self {
            name: format!("{}/{name} {dtype} {shape:?}", kind.map_or("rotary", Kind::name)),
            kind,
            eps: 1e-5,
            x: Operand::new(dtype, shape, Fill::normal(1, 3.0)),
            residual: false,
            weight: None,
            plus_one: false,
            bias: None,
            rope: None,
            dtype,
            other_storage: Storage::Dense,
            result_storage: Storage::Dense,
            wanted: [true; 2],
            has_bad_position: false,
        }
    }

    /// With a weight, and for LayerNorm a bias, whose axes before the last are `leading`.
    fn affine(mut self, dtype: DType, leading: &[usize]) -> Self {
        let shape = [leading, &self.x.shape[self.x.shape.len() - 1..]].concat();
        self.name += &format!(", weight {dtype} {leading:?}");
        self.weight = Some(Operand::new(dtype, &shape, Fill::normal(4, 1.0)));
        self.bias = (self.kind == Some(Kind::Layer)).then(|| Operand::new(dtype, &shape, Fill::normal(5, 1.0)));
        self
    }

    fn with_residual(self, residual: bool) -> Self {
        Self { name: self.name + if residual { ", residual" } else { "" }, residual, ..self }
    }

    /// The tables' or the positions' axes before the last are `leading`.
    fn rotated(
        mut self,
        pairing: Pairing,
        pairs: usize,
        [table, positions]: [Option<DType>; 2],
        leading: &[usize],
    ) -> Self {
        let (dtype, entries) = (table.unwrap_or(self.x.dtype), pairs << usize::from(pairing.per_column));
        self.name += &format!(", {pairs} pairs {dtype} {leading:?}, positions {positions:?}, {pairing:?}");
        let rows = if positions.is_some() { &[COVERED] } else { leading };
        let fill = Fill::by(|[first, second, third, _]| ((first * 31 + second * 17 + third * 7) % COVERED) as f64);
        let positions = positions.map(|dtype| Operand::new(dtype, &[leading, &[1]].concat(), fill));
        let table = Operand::new(dtype, &[rows, &[entries]].concat(), Fill::normal(6, 1.0));
        Self { rope: Some(Rope { pairing, table, positions }), ..self }
    }

    /// For x, the other inputs, and the results.
    fn stored(mut self, [x, other, results]: [Storage; 3]) -> Self {
        self.name += &format!(", {x:?} {other:?} {results:?}");
        (self.x.storage, self.other_storage, self.result_storage) = (x, other, results);
        let rope = self.rope.iter_mut().flat_map(|rope| [Some(&mut rope.table), rope.positions.as_mut()]);
        rope.chain([self.weight.as_mut(), self.bias.as_mut()]).flatten().for_each(|operand| operand.storage = other);
        self
    }

    fn call(&self, buffers: &mut Buffers) -> Result<Call> {
        let mut place = |name, given: &Operand, fill: &Fill| {
            buffers.tensor(name, given.dtype, &given.shape, given.storage, Some(fill))
        };
        let x = place("x", &self.x, &self.x.fill)?;
        let residual = Operand { storage: self.other_storage, ..self.x.clone() };
        let residual = self.residual.then(|| place("residual", &residual, &Fill::normal(2, 1.0))).transpose()?;
        let mut rotation = None;
        if let Some(Rope { pairing, table, positions }) = &self.rope {
            let (cos, sin) = (place("cos", table, &table.fill)?, place("sin", table, &Fill::normal(7, 1.0))?);
            rotation =
                Some(Rotation { cos, sin, positions: buffers.operand("positions", positions)?, pairing: *pairing });
        }
        let (weight, bias) = (buffers.operand("weight", &self.weight)?, buffers.operand("bias", &self.bias)?);
        let Self { kind, eps, plus_one, dtype, .. } = *self;
        Ok(Call { x, residual, kind, eps, weight, plus_one, bias, rotation, dtype })
    }

    fn run(&self, buffers: &mut Buffers, pass: &Pass, outcome: &mut Outcome) -> Result<()> {
        buffers.backend.norm(pass)?;
        outcome.failures.extend(buffers.collect()?);
        outcome.failures.extend(buffers.wrong_record(if self.has_bad_position { &["positions"] } else { &[] })?);
        for finding in judge_norm(pass, &buffers.memory(), Coverage::All)? {
            outcome.note(finding);
        }
        Ok(())
    }

    fn passes(&self, buffers: &mut Buffers, outcome: &mut Outcome) -> Result<()> {
        let call = self.call(buffers)?;
        let output = |buffers: &mut Buffers, name, like: Option<View>| {
            like.map(|like| buffers.output(name, &like, self.result_storage)).transpose()
        };
        let out = buffers.output("out", &call.output_layout()?, self.result_storage)?;
        let sum = output(buffers, "sum", call.residual)?;
        self.run(buffers, &Pass::forward(&call, &out, sum.as_ref())?, outcome)?;
        if self.has_bad_position {
            return Ok(());
        }
        let mut gradient_of = |like: View, seed| {
            buffers.tensor("grad", like.dtype, like.shape(), self.other_storage, Some(&Fill::normal(seed, 1.0)))
        };
        let (grad, grad_sum) = (gradient_of(out, 3)?, sum.map(|sum| gradient_of(sum, 8)).transpose()?);
        let dx = buffers.output("dx", &call.x, self.result_storage)?;
        if let (None, Some(rotation)) = (call.kind, call.rotation) {
            let call = Call { dtype: dx.dtype, ..Call::rotating(grad, rotation.transposed()) };
            return self.run(buffers, &Pass::forward(&call, &dx, None)?, outcome);
        }
        let dweight = output(buffers, "dweight", call.weight.filter(|_| self.wanted[0]))?;
        let dbias = output(buffers, "dbias", call.bias.filter(|_| self.wanted[1]))?;
        let call = Call { x: sum.unwrap_or(call.x), residual: None, ..call };
        self.run(buffers, &Pass::backward(&call, &Backward { grad, grad_sum, dweight, dbias }, &dx)?, outcome)
    }
}

impl Checked for Case {
    fn name(&self) -> &str {
        &self.name
    }

    fn tier(&self) -> Tier {
        match self.x.shape.iter().product::<usize>() {
            0..=70_000 => Tier::Tiny,
            70_001..=500_000 => Tier::Medium,
            _ => Tier::Large,
        }
    }

    fn judge(&self, backend: &mut dyn Backend) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        match self.passes(&mut Buffers::new(backend), &mut outcome) {
            Err(error) if self.has_bad_position && error.to_string().contains("expected positions from 0") => {}
            Err(error) => outcome.failures.push(format!("{:?}: {error}", error.kind())),
            Ok(()) => {}
        }
        Ok(outcome)
    }
}

/// Every case up to `tier`.
pub fn table(tier: Tier) -> Vec<Case> {
    let cases = [sizes(), hard_values(), modulated(), rotations(), (0..60).map(random).collect()].concat();
    cases.into_iter().filter(|case| case.tier() <= tier).collect()
}

/// Around every length at which a path changes how it takes a row. Types and options alternate.
fn sizes() -> Vec<Case> {
    let widths = [1, 2, 7, 8, 24, 64, 128, 200, 257, 1024, 1536, 3072, 4099, 5120, 8192, 8200, 16_384, 20_000];
    let mut shapes = widths.map(|width| vec![(20_000 / width).clamp(3, 70), width]).to_vec();
    let others: [&[usize]; 11] = [
        &[40],
        &[0, 16],
        &[5, 0],
        &[3, 0, 8],
        &[2, 3, 4, 40],
        &[1100, 136],
        &[70_000, 8],
        &[1501, 3072],
        &[1001, 4096],
        &[301, 16_384],
        &[2, 1_000_003],
    ];
    shapes.extend(others.map(<[usize]>::to_vec));
    let mut cases = Vec::new();
    for (turn, shape) in shapes.iter().enumerate() {
        for (way, kind) in Kind::ALL.into_iter().enumerate() {
            let dtype = TYPES[(turn + way) % 3];
            let case = Case::new("size", Some(kind), dtype, shape).with_residual((turn / 3 + way) % 2 == 0);
            cases.push(case.affine(if turn % 4 == 3 { DType::F32 } else { dtype }, &[]));
        }
    }
    cases
}

/// Each row has its own kind of trouble, which the others must not feel.
fn hard_values() -> Vec<Case> {
    let mut cases = Vec::new();
    for (width, kind) in [4, 1003, 3072].into_iter().flat_map(|width| Kind::ALL.map(|kind| (width, kind))) {
        for dtype in TYPES {
            let (huge, normal) = (if dtype == DType::F16 { 1e4 } else { 1e15 }, Fill::normal(1, 1.0));
            let fill = Fill::by(move |index @ [.., row, column]| match row {
                0 => 0.0,
                1 => 1000.1,
                2 => 40_000.0 + (column % 4) as f64,
                3 if column == width - 1 => f64::NAN,
                4 if column == width / 2 => f64::INFINITY,
                5 => huge * normal.at(index),
                6 => 1e-6 * normal.at(index),
                7 if column == 0 => 3e4,
                _ => normal.at(index),
            });
            let mut case = Case::new("hard values", Some(kind), dtype, &[9, width]);
            case.x.fill = fill;
            cases.push(case);
        }
        let case = Case::new("no eps", Some(kind), DType::Bf16, &[5, width]).affine(DType::Bf16, &[]);
        cases.push(Case { eps: 0.0, ..case });
    }
    cases
}

/// Weights for each batch entry, head or token.
fn modulated() -> Vec<Case> {
    let leading: [&[usize]; 5] = [&[3, 1, 1], &[2], &[3, 1, 2], &[3, 9, 2], &[1, 1, 1]];
    let case = |(turn, leading): (usize, &[usize])| {
        let case = Case::new("modulated", Some(Kind::ALL[(turn + 1) % 2]), DType::Bf16, &[3, 9, 2, 192]);
        Case { plus_one: true, dtype: TYPES[turn % 2], ..case.affine(TYPES[turn / 2 % 2], leading) }
    };
    leading.into_iter().enumerate().map(case).collect()
}

fn rotations() -> Vec<Case> {
    let mut cases = Vec::new();
    for (turn, (interleaved, per_column)) in
        [(false, false), (true, false), (false, true), (true, true)].into_iter().enumerate()
    {
        let pairing = |head_dim| Pairing { head_dim, interleaved, per_column, transposed: false };
        for (way, (dim, pairs)) in [(128, 64), (64, 16), (46, 23), (80, 10), (2, 1)].into_iter().enumerate() {
            let case = Case::new("size", None, TYPES[(turn + way) % 3], &[2, 11, 3, dim]);
            let types = [Some(TYPES[way % 2]), [None, Some(DType::I32), Some(DType::I64)][(turn + 2 * way) % 3]];
            cases.push(case.rotated(pairing(dim), pairs, types, &[1 + way % 2, 11, 1]));
        }
        for shape in [[2, 11, 3, 128], [1, 2, 9, 1536], [1, 1201, 24, 128]] {
            let case = Case::new("with RoPE", Some(Kind::Rms), DType::Bf16, &shape).affine(DType::Bf16, &[]);
            let leading = if shape[3] == 128 { [shape[1], 1] } else { [1, shape[2]] };
            cases.push(case.rotated(pairing(128), 64, [Some(DType::F32), None], &leading));
        }
        let (dtype, bad) =
            [(DType::I32, -1.0), (DType::I32, 50.0), (DType::I64, 2f64.powi(32)), (DType::I64, -1.0)][turn];
        let mut case = Case::new("a bad position", None, DType::Bf16, &[2, 5, 3, 64]);
        case = case.rotated(pairing(64), 32, [None, Some(dtype)], &[2, 5, 1]);
        for positions in case.rope.iter_mut().flat_map(|rope| &mut rope.positions) {
            positions.fill = positions.fill.clone().except(bad, |at| at[..2] == [1, 3]);
        }
        cases.push(Case { has_bad_position: true, ..case });
    }
    cases
}

/// A tiny case with any shape, strides and options.
pub fn random(seed: u64) -> Case {
    let random = &mut SmallRng::seed_from_u64(seed);
    let rows: Vec<usize> = (0..random.random_range(0..=3)).map(|_| random.random_range(1..6)).collect();
    let unit = if random.random_ratio(2, 3) { 16 } else { 2 };
    let (head_dim, heads) = (unit * random.random_range(1..9), random.random_range(1..4));
    let thinned = |random: &mut SmallRng| -> Vec<usize> {
        let kept = &rows[random.random_range(0..=rows.len())..];
        kept.iter().map(|&extent| if random.random() { 1 } else { extent }).collect()
    };
    let dtype = |random: &mut SmallRng| TYPES[random.random_range(0..3)];
    let kind = Kind::ALL.get(random.random_range(0..5) / 2).copied();
    let mut case = Case::new("random", kind, dtype(random), &[&rows[..], &[heads * head_dim]].concat());
    if kind.is_some() && random.random_ratio(3, 4) {
        case = case.affine(dtype(random), &thinned(random)).with_residual(random.random());
        (case.plus_one, case.wanted) = (random.random(), [random.random(), random.random()]);
        case.weight = case.weight.filter(|_| random.random_ratio(5, 6));
    }
    if kind.is_none() || random.random_ratio(1, 3) {
        let pairing =
            Pairing { head_dim, interleaved: random.random(), per_column: random.random(), transposed: false };
        let pairs = (head_dim / 2).min(unit / 2 * random.random_range(1..12));
        let types = [Some(dtype(random)), [DType::I32, DType::I64].get(random.random_range(0..4)).copied()];
        case = case.rotated(pairing, pairs, types, &thinned(random));
    }
    if random.random_ratio(1, 4) {
        case.dtype = dtype(random);
    }
    let mut storages = [(); 3].map(|()| *Storage::WRITABLE.choose(random).expect("there are some"));
    match random.random_range(0..4) {
        0 => storages[1] = Storage::Expanded(random.random_range(0..16)),
        1 => {}
        _ => {
            storages = storages.map(|_| [Storage::Dense, Storage::Sliced, Storage::Reversed][random.random_range(0..3)])
        }
    }
    Case { name: format!("{} #{seed}", case.name), ..case }.stored(storages)
}
