//! The cases of softmax, add and their gradients.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use undivided_core::matmul::Activation;
use undivided_core::rowwise::{self, Algorithm, Pass, Softmax};
use undivided_core::{DType, Result, View};
use undivided_reference::{Coverage, judge_rows};

use crate::buffers::Buffers;
use crate::{Backend, Checked, Fill, Operand, Outcome, Storage, Tier};

const TYPES: [DType; 3] = [DType::F32, DType::Bf16, DType::F16];
const ALGORITHMS: [Option<Algorithm>; 3] = [None, Some(Algorithm::Row), Some(Algorithm::Online)];

#[derive(Clone)]
enum Work {
    Softmax(Softmax),
    Add(Operand),
    Activate(Activation),
}

/// One operation and then its gradient.
#[derive(Clone)]
pub struct Case {
    pub name: String,
    work: Work,
    x: Operand,
    grad: (Fill, Storage),
    result_storage: Storage,
}

impl Case {
    pub fn softmax(name: &str, dtype: DType, shape: &[usize], options: Softmax) -> Self {
        let Softmax { dim, log, algorithm } = options;
        let (log, algorithm) = (if log { "log_" } else { "" }, algorithm.map(|forced| format!(" {forced:?}")));
        let name = format!("{log}softmax/{name} {dtype} {shape:?} dim {dim}{}", algorithm.unwrap_or_default());
        Self::new(name, Work::Softmax(options), Operand::new(dtype, shape, Fill::normal(1, 3.0)))
    }

    pub fn add(dtype: DType, x: &[usize], y: &[usize]) -> Self {
        let work = Work::Add(Operand::new(dtype, y, Fill::normal(2, 1.0)));
        Self::new(format!("add/{dtype} {x:?} and {y:?}"), work, Operand::new(dtype, x, Fill::normal(1, 1.0)))
    }

    fn new(name: String, work: Work, x: Operand) -> Self {
        Self { name, work, x, grad: (Fill::normal(3, 1.0), Storage::Dense), result_storage: Storage::Dense }
    }

    fn filled(mut self, fill: Fill) -> Self {
        self.x.fill = fill;
        self
    }

    /// For x, the other input of each pass, and the results.
    fn stored(mut self, [x, other, results]: [Storage; 3]) -> Self {
        self.name += &format!(", {x:?} {other:?} {results:?}");
        (self.x.storage, self.grad.1, self.result_storage) = (x, other, results);
        if let Work::Add(y) = &mut self.work {
            y.storage = other;
        }
        self
    }

    fn passes(&self, buffers: &mut Buffers, outcome: &mut Outcome) -> Result<()> {
        let grad_of = |buffers: &mut Buffers, out: &View| {
            buffers.tensor("grad", out.dtype, out.shape(), self.grad.1, Some(&self.grad.0))
        };
        let mut run = |buffers: &mut Buffers, passes: &[Pass]| -> Result<()> {
            passes.iter().try_for_each(|pass| buffers.backend.rowwise(pass))?;
            outcome.failures.extend(buffers.collect()?);
            for pass in passes {
                let finding = judge_rows(pass, &buffers.memory(), Coverage::Sampled { seed: 1, budget: 1 << 29 })?;
                outcome.note(finding);
            }
            Ok(())
        };
        let x = buffers.input("x", &self.x)?;
        match &self.work {
            &Work::Softmax(options) => {
                let out = buffers.output("out", &x, self.result_storage)?;
                run(buffers, &[Pass::softmax(options, &x, &out)?])?;
                let (grad, dx) = (grad_of(buffers, &out)?, buffers.output("dx", &x, self.result_storage)?);
                run(buffers, &[Pass::softmax_gradient(options, &grad, &out, &dx)?])
            }
            &Work::Activate(activation) => {
                let out = buffers.output("out", &x, self.result_storage)?;
                let (grad, dx) = (grad_of(buffers, &out)?, buffers.output("dx", &x, self.result_storage)?);
                let forward = Pass::activate(activation, &x, None, &out)?;
                run(buffers, &[forward, Pass::activate(activation, &x, Some(&grad), &dx)?])
            }
            Work::Add(y) => {
                let y = buffers.input("y", y)?;
                let out = buffers.output("out", &rowwise::add_layout(&x, &y)?, self.result_storage)?;
                run(buffers, &[Pass::add(&x, &y, &out)?])?;
                let grad = grad_of(buffers, &out)?;
                [x, y].iter().try_for_each(|operand| {
                    let sums = Pass::sums(&grad, operand.shape(), |like| buffers.output("sum", like, Storage::Dense))?;
                    let last = sums.last().map_or(grad.elements(), |pass| pass.out.elements());
                    assert_eq!(last, operand.elements(), "the sums end in the operand's shape");
                    run(buffers, &sums)
                })
            }
        }
    }
}

impl Checked for Case {
    fn name(&self) -> &str {
        &self.name
    }

    fn tier(&self) -> Tier {
        let other = if let Work::Add(y) = &self.work { y.shape.iter().product() } else { 0 };
        match self.x.shape.iter().product::<usize>().max(other) {
            0..=300_000 => Tier::Tiny,
            300_001..=2_000_000 => Tier::Medium,
            _ => Tier::Large,
        }
    }

    fn judge(&self, backend: &mut dyn Backend) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        if let Err(error) = self.passes(&mut Buffers::new(backend), &mut outcome) {
            outcome.failures.push(format!("{:?}: {error}", error.kind()));
        }
        Ok(outcome)
    }
}

/// Every case up to `tier`.
pub fn table(tier: Tier) -> Vec<Case> {
    let cases = [sizes(), hard_values(), layouts(), adds(), activations(), (0..60).map(random).collect()].concat();
    cases.into_iter().filter(|case| case.tier() <= tier).collect()
}

fn along(dim: i64, log: bool) -> Softmax {
    Softmax { dim, log, algorithm: None }
}

/// Around every length at which a path changes its algorithm. Types and options alternate.
fn sizes() -> Vec<Case> {
    let widths = [1, 2, 7, 8, 9, 31, 63, 64, 65, 257, 1024, 1025, 4096, 4099, 8200, 16_384, 16_392, 32_768, 50_257];
    let mut shapes: Vec<(Vec<usize>, i64)> = widths.map(|width| (vec![(4000 / width).clamp(3, 70), width], -1)).into();
    let others: [(&[usize], i64); 22] = [
        (&[], 0),
        (&[0, 5], 1),
        (&[5, 0], 1),
        (&[128, 257], 1),
        (&[2, 131_072], 1),
        (&[270_001], 0),
        (&[3, 400_000], 1),
        (&[1, 40], 0),
        (&[3, 700], 0),
        (&[100, 70], 0),
        (&[512, 33], 0),
        (&[2, 1100, 9], 1),
        (&[4200, 65], 0),
        (&[5000, 3], 0),
        (&[2, 3, 4, 5], -3),
        (&[70_000, 4], 1),
        (&[3000, 1024], 1),
        (&[600, 4096], 1),
        (&[140, 50_257], 1),
        (&[70, 131_072], 1),
        (&[20, 262_144], 1),
        (&[1 << 23], 0),
    ];
    shapes.extend(others.map(|(shape, dim)| (shape.to_vec(), dim)));
    let mut cases = Vec::new();
    for (turn, (shape, dim)) in shapes.iter().enumerate() {
        for (way, algorithm) in ALGORITHMS.into_iter().enumerate() {
            let options = Softmax { dim: *dim, log: (turn / 3 + way) % 2 == 1, algorithm };
            cases.push(Case::softmax("size", TYPES[(turn + way) % 3], shape, options));
        }
    }
    cases
}

/// Each row has its own kind of trouble, which the others must not feel.
fn hard_values() -> Vec<Case> {
    let mut cases = Vec::new();
    for (turn, (width, across)) in
        [(40, false), (1003, false), (20_000, false), (50, true), (4300, true)].into_iter().enumerate()
    {
        for log in [false, true] {
            let dtype = TYPES[(turn + usize::from(log)) % 3];
            let (huge, normal) = (if dtype == DType::F16 { 65_504.0 } else { 3.38e38 }, Fill::normal(1, 1.0));
            let fill = Fill::by(move |index @ [.., third, fourth]| {
                let ((row, column), normal) =
                    (if across { (fourth, third) } else { (third, fourth) }, normal.at(index));
                let is_last = column == width - 1;
                match row {
                    0 => f64::NEG_INFINITY,
                    1 if !is_last => f64::NEG_INFINITY,
                    2 if column > 0 => f64::NEG_INFINITY,
                    3 if is_last => f64::NAN,
                    4 if column == width / 2 => f64::INFINITY,
                    5 => -huge,
                    6 => huge * normal.signum(),
                    7 => 1e4 + normal,
                    8 => 200.0 * column as f64 / width as f64,
                    9 => f64::from(column == 0),
                    10 => 60.0 * normal,
                    11 if is_last => f64::NAN,
                    11 => f64::NEG_INFINITY,
                    _ => normal,
                }
            });
            let (shape, dim) = if across { ([width, 13], 0) } else { ([13, width], 1) };
            let mut case = Case::softmax("hard values", dtype, &shape, along(dim, log)).filled(fill);
            case.grad.0 = if turn % 2 == 0 { Fill::all(0.1) } else { case.grad.0 };
            cases.push(case);
        }
    }
    cases
}

fn layouts() -> Vec<Case> {
    let mut cases = Vec::new();
    for (turn, storage) in Storage::WRITABLE.into_iter().enumerate().skip(1) {
        let (dtype, options) = (TYPES[turn % 3], along(-1, turn % 2 == 0));
        for storages in [[storage; 3], [storage, Storage::Expanded(0b111), Storage::Dense]] {
            cases.push(Case::softmax("layout", dtype, &[9, 3, 200], options).stored(storages));
            cases.push(Case::softmax("layout", dtype, &[2, 1, 40_000], options).stored(storages));
            cases.push(Case::add(dtype, &[9, 3, 200], &[9, 3, 200]).stored(storages));
        }
    }
    cases
}

fn adds() -> Vec<Case> {
    let shapes: [[&[usize]; 2]; 15] = [
        [&[4097], &[4097]],
        [&[], &[]],
        [&[0, 5], &[5]],
        [&[100_000], &[]],
        [&[300, 256], &[256]],
        [&[3000, 40], &[40]],
        [&[30, 257], &[30, 1]],
        [&[40, 1], &[1, 50]],
        [&[2, 3, 4, 50], &[3, 1, 50]],
        [&[5, 1, 7, 1], &[1, 6, 1, 8]],
        [&[1, 1, 9], &[9]],
        [&[9000, 3], &[3]],
        [&[3, 9000], &[3, 1]],
        [&[5_000_003], &[5_000_003]],
        [&[4096, 2048], &[2048]],
    ];
    let mut cases: Vec<_> = shapes.iter().flat_map(|[x, y]| TYPES.map(|dtype| Case::add(dtype, x, y))).collect();
    let mut equal_terms = Case::add(DType::F32, &[290_000], &[1]);
    equal_terms.grad.0 = Fill::all(0.1);
    cases.push(equal_terms);
    cases
}

fn activations() -> Vec<Case> {
    const SPECIAL: [f64; 10] =
        [0.0, -0.0, 1e-30, 101.0, -101.0, 1e30, -1e30, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
    let fill =
        Fill::by(|[.., row, column]| *SPECIAL.get(column).unwrap_or(&((row * 1001 + column) as f64 / 200.0 - 20.0)));
    let case = |activation: Activation, dtype| {
        let x = Operand::new(dtype, &[8, 1001], fill.clone());
        Case::new(format!("activation/{activation} {dtype}"), Work::Activate(activation), x)
    };
    let transposed = [Storage::Dense, Storage::Transposed, Storage::Dense];
    let of_kind = |kind| [case(kind, DType::F32), case(kind, DType::Bf16), case(kind, DType::F16).stored(transposed)];
    Activation::ALL.into_iter().flat_map(of_kind).collect()
}

/// A tiny case with any shape, strides and options.
pub fn random(seed: u64) -> Case {
    let mut random = SmallRng::seed_from_u64(seed);
    let mut shape: Vec<usize> = (0..random.random_range(1..=4)).map(|_| random.random_range(1..6)).collect();
    for most in [20, 8 << random.random_range(0..7)] {
        let axis = random.random_range(0..shape.len());
        shape[axis] = random.random_range(1..most);
    }
    let (dtype, rank) = (TYPES[random.random_range(0..3)], shape.len() as i64);
    let case = if random.random_ratio(1, 3) {
        let mut thinned = || shape.iter().map(|&extent| if random.random_ratio(1, 3) { 1 } else { extent }).collect();
        let (x, y): (Vec<_>, Vec<_>) = (thinned(), thinned());
        Case::add(dtype, &x, &y[random.random_range(0..2)..])
    } else {
        let (dim, algorithm) = (random.random_range(-rank..rank), ALGORITHMS[random.random_range(0..3)]);
        Case::softmax("random", dtype, &shape, Softmax { dim, log: random.random(), algorithm })
    };
    let storages = [(); 3].map(|()| *Storage::WRITABLE.choose(&mut random).expect("there are some"));
    let storages = if random.random() { storages } else { [storages[0]; 3] };
    Case { name: format!("{} #{seed}", case.name), ..case }.stored(storages)
}
